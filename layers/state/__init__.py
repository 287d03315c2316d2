"""A step's batch, and the cache that lasts between steps."""
