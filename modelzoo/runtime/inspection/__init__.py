"""Finding out what a model holds, and what the user's code in it reads, changes and computes."""
