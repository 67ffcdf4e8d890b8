"""Detection of near duplicates and of transformed (mirrored or cropped) duplicates."""
