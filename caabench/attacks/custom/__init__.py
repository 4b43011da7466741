"""Attacks that users register: their adapter, and the validation of their results."""
