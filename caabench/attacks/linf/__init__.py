"""Attacks on L-infinity noise alone, which the literature uses to evaluate filters."""
