"""Causal attention, with and without a cache."""
