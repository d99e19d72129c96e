"""What Spout adds to vLLM's sampling, inside the engine: mixing, token masks, DRY and XTC. None of it imports vLLM.

`options` travel with a request to the scheduler (`patches/pairs.py`), which tells the worker what each step samples.
There, `patches/runner.py` calls `batch`, and `ops` and `dry` do the tensor work.
"""
