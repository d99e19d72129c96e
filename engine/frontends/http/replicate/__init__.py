"""Replicate's prediction API."""
