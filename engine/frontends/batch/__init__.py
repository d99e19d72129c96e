"""`spout run --batch`: a file of requests, answered in order, with a journal to resume from."""
