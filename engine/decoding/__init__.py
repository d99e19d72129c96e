"""From the model's input to an answer: ways to step a request, and its tokens as text and tool calls."""
