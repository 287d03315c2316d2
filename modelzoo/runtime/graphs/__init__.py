"""Steps, or pieces of them, that are replayed with no Python."""
