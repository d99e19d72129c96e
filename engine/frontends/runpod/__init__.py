"""`spout runpod`: a serverless worker."""

from ...compat import released_names

__getattr__ = released_names(__name__)
