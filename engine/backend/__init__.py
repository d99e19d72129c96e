"""What runs the model. `protocol` is all that the rest of Spout uses, and `vllm` implements it."""
