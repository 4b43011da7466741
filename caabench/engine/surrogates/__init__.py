"""Surrogate gradients for models that mask their own: BPDA (Athalye et al., 2018), derived automatically."""
