"""The user's forward hooks, within a step."""
