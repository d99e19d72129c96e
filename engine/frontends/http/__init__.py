"""`spout serve`: the HTTP routes, and what a request passes before them."""

from ...compat import released_names

__getattr__ = released_names(__name__)
