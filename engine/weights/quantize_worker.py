"""Runs auto-round, as a program that `quantize.py` starts. Its memory and its hold on the GPU end with it."""

import gc
import json
import sys
from pathlib import Path
from typing import Any

import torch
from auto_round import AutoRound, SignRoundConfig  # type: ignore[import-untyped]

from ..request.types import Json


def quantize(job: Json) -> None:
    batch_size, samples = job["batch_size"], torch.tensor(job["samples"])
    # Without a mask of ours, auto-round would hide each padding token, which in many chat models also ends a turn.
    # It needs one token to be masked, and the last of a sample is no other token's context.
    mask = torch.ones_like(samples)
    mask[:, -1] = 0
    batches = zip(samples.split(batch_size), mask.split(batch_size), strict=True)
    # auto-round's own rate is 1 ÷ iterations, which in a short run is too coarse. Its "light" recipe has this cap too.
    rate = min(1 / max(1, job["iterations"]), 5e-3)
    tuner: Any = AutoRound(
        job["model"],
        scheme="W4A16",
        alg_configs=SignRoundConfig(group_size=job["group_size"], sym=False, iters=job["iterations"], lr=rate),
        dataset=[{"input_ids": ids, "attention_mask": seen} for ids, seen in batches],
        nsamples=len(samples),
        seqlen=samples.shape[1],
        batch_size=batch_size,
        device_map=0 if job["device"] == "gpu" else "cpu",
        enable_torch_compile=False,  # It needs a C compiler, which a machine for serving may not have.
        trust_remote_code=job["trust_remote_code"],
    )
    _, folders = tuner.quantize_and_save(job["output"], format="auto_awq")
    Path(folders if isinstance(folders, str) else folders[0]).rename(job["result"])


if __name__ == "__main__":
    gc.freeze()  # auto-round collects garbage several times for each block, and would scan all of torch each time.
    try:
        quantize(json.load(sys.stdin))
    except KeyboardInterrupt:
        sys.exit(130)
