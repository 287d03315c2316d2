"""Giving a built model its parts, storage and weights."""
