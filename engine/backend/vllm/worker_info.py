"""Asks a vLLM worker what it runs the model with."""

from typing import Any

from ...request.types import Json


def describe_worker(worker: Any) -> Json:
    from vllm.model_executor.layers.linear import LinearBase

    layers = list(worker.get_model().modules())
    return {
        "runner": type(worker.model_runner).__module__,
        "linear_kernels": sorted({kernel_name(layer) for layer in layers if isinstance(layer, LinearBase)}),
        "attention": sorted({layer.attn_backend.get_name() for layer in layers if hasattr(layer, "impl")}),
    }


def kernel_name(layer: Any) -> str:
    method = getattr(layer, "scheme", None) or layer.quant_method  # compressed-tensors has a scheme for each layer.
    return type(getattr(method, "kernel", method)).__name__
