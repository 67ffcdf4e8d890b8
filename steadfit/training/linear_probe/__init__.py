"""Fits a linear head on frozen features by cross-validated ridge regression, without torch."""
