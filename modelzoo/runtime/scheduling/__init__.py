"""Which requests run in each step, and in which blocks of the cache."""
