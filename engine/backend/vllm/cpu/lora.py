"""Keep adapters away from the base model's requests, on a CPU.

vLLM gives a token with no adapter the slot -1, which its CPU functions read as the last slot. In a batch with any
adapter, such a token would get that slot's adapter. This can go once they skip -1, as the GPU's kernels do.
"""

from collections.abc import Callable
from typing import Any

import torch
from vllm.lora.ops.torch_ops import lora_ops
from vllm.lora.punica_wrapper import punica_cpu

Expand = Callable[..., None]


def install() -> None:
    for name in ("bgmv_expand", "bgmv_expand_slice"):
        expand = _skipping_the_base(getattr(lora_ops, name))
        for module in (lora_ops, punica_cpu):
            setattr(module, name, expand)


def _skipping_the_base(expand: Expand) -> Expand:
    def skipping(
        x: torch.Tensor, weights: torch.Tensor, y: torch.Tensor, slots: torch.Tensor, *more: Any, **options: Any
    ) -> None:
        expand(x.where(slots[:, None] >= 0, 0), weights, y, slots, *more, **options)

    return skipping
