"""What keeps an engine running: its loop, fair queue, streams, health and processes."""
