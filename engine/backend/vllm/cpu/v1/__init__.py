"""What vLLM 0.32 and its V1 model runner need. This folder can go once a newer vLLM has a CPU build."""
