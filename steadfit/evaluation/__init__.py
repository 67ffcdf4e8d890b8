"""Everything that follows from a model's logits: metrics, plots, audit, report and comparison."""
