"""OpenAI's API: vLLM's own handlers behind a guard, and the same shapes for our requests."""
