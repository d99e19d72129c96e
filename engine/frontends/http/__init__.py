"""`spout serve`: the HTTP server, with its routes and middleware."""
