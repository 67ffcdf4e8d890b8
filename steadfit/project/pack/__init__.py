"""`steadfit pack`: build an installable wheel from a trained model."""
