"""Loading a model with its data, and validating that they match. Shared by evaluation and training."""
