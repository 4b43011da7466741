"""Loading classifiers from built-in names, checkpoints, factories and exported programs."""
