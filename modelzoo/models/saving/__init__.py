"""Saving a model, unless it has changes that a checkpoint would lose."""
