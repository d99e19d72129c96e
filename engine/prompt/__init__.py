"""From a `Request` to the model's input: the chat template, escaping, and tokenising."""
