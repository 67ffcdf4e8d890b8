"""Feature extraction with a pretrained backbone, and its per-image cache."""
