"""From a `Request` to the model's input: the chat template, escaping, and tokenising."""

from ..compat import released_names

__getattr__ = released_names(__name__)
