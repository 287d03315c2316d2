"""A file of wiring for each family."""
