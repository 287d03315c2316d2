"""The host's memory: how much is free, and pinned buffers."""
