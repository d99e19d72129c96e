"""Cog: its inputs, what predict.py calls, and `spout cog`, which runs its server without Docker."""
