"""Rotary position embedding and its scaling schemes."""
