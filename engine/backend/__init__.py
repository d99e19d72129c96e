"""Everything that touches vLLM: its arguments, its client and its processes."""
