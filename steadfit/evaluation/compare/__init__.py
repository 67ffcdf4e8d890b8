"""`steadfit compare`: whether two runs, or two sets of seeds, differ significantly."""
