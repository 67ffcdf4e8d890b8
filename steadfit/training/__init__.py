"""Training. train.py is the entry point, and calls linear_probe/ and the loop in trainer.py."""
