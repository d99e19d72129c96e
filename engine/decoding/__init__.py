"""Ways to step a request. Each is an async generator of lists of new token ids, closed at the answer's end."""
