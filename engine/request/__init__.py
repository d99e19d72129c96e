"""What every layer shares: a request, its limits and defaults, and the outputs and errors that answer it."""
