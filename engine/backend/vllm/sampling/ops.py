"""Sampling steps as functions of tensors, with a row for each request. None of them waits for the device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def to_device(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Copy through pinned memory, as a copy from pageable memory would block until the forward pass ends."""
    tensor = torch.as_tensor(values, dtype=dtype)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def blend(first: Tensor, second: Tensor, alpha: Tensor) -> Tensor:
    """(1 - alpha) * log_softmax(first) + alpha * log_softmax(second). A token that either rules out stays out."""
    mixed = first.log_softmax(-1).lerp_(second.log_softmax(-1), alpha)
    return mixed.nan_to_num_(nan=-torch.inf, posinf=-torch.inf, neginf=-torch.inf)


def restrict(logits: Tensor, allowed: Tensor) -> Tensor:
    """A row that would have no token left stays as it is, because vLLM can't sample from nothing."""
    restricted = torch.where(allowed, logits, -torch.inf)
    return torch.where(restricted.amax(-1, keepdim=True) > -torch.inf, restricted, logits)


def truncate(logits: Tensor, temperature: Tensor, min_p: Tensor, top_k_top_p: Callable[[Tensor], Tensor]) -> Tensor:
    """The probabilities that vLLM would sample from."""
    scaled = logits / temperature
    scaled.masked_fill_(scaled < scaled.amax(-1, keepdim=True) + min_p.log(), -torch.inf)
    return top_k_top_p(scaled).softmax(-1)


def exclude_top_choices(logits: Tensor, probabilities: Tensor, threshold: Tensor) -> Tensor:
    """XTC: of the tokens whose probability reaches the threshold, keep only the least likely."""
    impossible = probabilities == 0
    top = (probabilities >= threshold) & ~impossible
    top.scatter_(1, torch.where(top, probabilities, torch.inf).argmin(-1, keepdim=True), False)
    return logits.masked_fill(top | impossible, -torch.inf)
