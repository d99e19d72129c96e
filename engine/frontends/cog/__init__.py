"""Cog: what `predict.py` needs, and its server without Docker."""
