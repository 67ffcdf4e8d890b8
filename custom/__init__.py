"""Your custom models, losses and augmentations. Editing any file here re-runs train."""
