"""What Spout adds to vLLM's sampling, inside the engine: mixing, token masks, DRY and XTC.

`options` travel with a request to the `scheduler`, which tells the worker what each step samples. There, `hooks` call
`batch` from either model runner, and `ops` and `dry` do the tensor work.
"""
