"""Backbones as torch modules: built-in, from timm or torchvision, and concatenated."""
