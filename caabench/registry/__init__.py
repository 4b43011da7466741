"""The single declaration of each component, suite, attack and data set. No module imports torch."""
