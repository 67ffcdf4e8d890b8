"""Validation of a manifest, independently of the source format."""
