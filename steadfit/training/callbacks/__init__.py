"""Callbacks for progress, run logs, TensorBoard and divergence. None can change a result."""
