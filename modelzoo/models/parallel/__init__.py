"""Splitting a model between ranks."""
