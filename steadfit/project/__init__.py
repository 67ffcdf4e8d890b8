"""The commands that operate on a project: its data, params, git history, runs and model."""
