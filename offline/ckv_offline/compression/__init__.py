"""Fitting pools, and the plans that say how large they are."""
