"""`spout router`: vllm-router, on a private port behind a proxy."""
