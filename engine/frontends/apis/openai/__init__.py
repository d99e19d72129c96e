"""OpenAI's chat completions, completions and models, and the two endpoints that vLLM adds for tokens."""
