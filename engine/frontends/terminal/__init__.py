"""Reading from a terminal or a pipe, and printing answers to it."""
