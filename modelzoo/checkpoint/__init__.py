"""Hugging Face checkpoint folders: finding them, reading them and writing them."""

from modelzoo.checkpoint.source import CheckpointError

__all__ = ["CheckpointError"]
