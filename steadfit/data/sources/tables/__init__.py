"""Label tables: reading them, and joining their rows to images."""
