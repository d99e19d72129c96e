"""The `spout` command."""
