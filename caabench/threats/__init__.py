"""Threat models: the perturbations that an attack may apply, and their parameter intervals."""
