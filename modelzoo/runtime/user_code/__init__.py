"""Finding out what the user's code in a model reads, changes and computes."""
