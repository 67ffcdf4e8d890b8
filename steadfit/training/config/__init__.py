"""Resolves params, data and hardware into a training config with no `auto` values."""
