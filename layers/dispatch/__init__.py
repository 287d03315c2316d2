"""What decides which code a layer runs."""
