"""Checkpoints: fetching them, telling their format, and making them runnable."""
