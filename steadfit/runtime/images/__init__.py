"""Image discovery, decoding and preprocessing."""
