"""Keep adapters away from the base model's requests, on a CPU.

vLLM gives a token with no adapter the slot -1, which its CPU functions read as the last slot. In a batch with any
adapter, such a token would get that slot's adapter. This can go once they skip -1, as the GPU's kernels do.
"""

from collections.abc import Callable
from typing import Any

import torch

from ..patches.target import Target, check

Expand = Callable[..., None]
_MODULES = ("ops.torch_ops.lora_ops", "punica_wrapper.punica_cpu")
_PARAMETERS = "inputs, lora_b_weights, output_tensor, lora_indices_tensor, ..."


def install() -> None:
    for name in ("bgmv_expand", "bgmv_expand_slice"):
        # Check both first, as the second module would import the first one's replacement.
        targets = [Target(f"vllm.lora.{module}:{name}", _PARAMETERS) for module in _MODULES]
        check(targets)
        expand = _skipping_the_base(targets[0].get())
        for target in targets:
            target.set(expand)


def _skipping_the_base(expand: Expand) -> Expand:
    def skipping(
        x: torch.Tensor, weights: torch.Tensor, y: torch.Tensor, slots: torch.Tensor, *more: Any, **options: Any
    ) -> None:
        expand(x.where(slots[:, None] >= 0, 0), weights, y, slots, *more, **options)

    return skipping
