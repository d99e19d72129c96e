"""`spout serve`: the HTTP routes, and what a request passes before them."""
