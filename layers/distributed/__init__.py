"""Dividing tensors between ranks, and putting results together."""
