"""A program that `grammar.py` starts. It imports nothing else of Spout's, so that it is small and forks quickly."""
