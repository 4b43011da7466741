"""The attacks of Hsiung et al., "Towards Compositional Adversarial Robustness" (2023)."""
