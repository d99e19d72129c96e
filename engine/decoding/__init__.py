"""From the model's input to an answer: the decoding loops, and turning their tokens into text and tool calls."""
