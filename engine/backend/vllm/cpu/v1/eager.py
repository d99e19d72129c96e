"""Fast paths through vLLM's layers, for a CPU in eager mode, where Python takes half of a small step.

Each returns what the layer's `forward` would, but evaluates its fixed branches only once. A layer with any
unusual option keeps its `forward`. They can go once vLLM compiles a model for a CPU in seconds, not minutes.
"""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from vllm import _custom_ops as ops
from vllm.distributed.kv_transfer import has_kv_transfer_group
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.v1.attention.backend import AttentionType
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackendImpl

Forward = Callable[..., Any]
_VECTOR = 16  # vLLM's norm kernel needs a hidden size that is a multiple of this.


def install_fast_paths(model: torch.nn.Module) -> None:
    """Call once the weights and the KV cache are in place."""
    modules = list(model.modules())
    hooked = any(module._forward_hooks or module._forward_pre_hooks for module in modules)
    for module in modules:
        vars(module).update(module._modules)  # Skips `Module.__getattr__`, the slow way to a submodule.
        if not hooked and type(module).__call__ is torch.nn.Module.__call__:
            setattr(type(module), "__call__", property(attrgetter("forward")))  # noqa: B010
        if (make := _FAST_PATHS.get(type(module))) and (forward := make(module)):
            module.forward = forward


def _linear(layer: Any) -> Forward | None:
    if not hasattr(layer, "packed") or layer.tp_size > 1 or layer.skip_bias_add or not layer.return_bias:
        return None
    multiply, bias = layer.multiply, layer.bias
    if (order := getattr(layer, "input_order", None)) is not None:  # The layer has act-order.
        return lambda input_: (multiply(input_.index_select(-1, order), bias), None)
    return lambda input_: (multiply(input_, bias), None)


def _norm(norm: Any) -> Forward | None:
    if not norm.has_weight or norm.variance_size_override is not None or norm.hidden_size % _VECTOR:
        return None
    own, weight, epsilon = norm.forward, norm.weight.data, norm.variance_epsilon
    dtype, add_and_norm = weight.dtype, torch.ops._C.fused_add_rms_norm.default

    def forward(x: torch.Tensor, residual: torch.Tensor | None = None) -> Any:
        if residual is None or x.ndim != 2 or not x.dtype is residual.dtype is dtype:
            return own(x, residual)
        x, residual = x.contiguous(), residual.contiguous()
        add_and_norm(x, residual, weight, epsilon)
        return x, residual

    return forward


def _activation(_layer: Any) -> Forward:
    def forward(x: torch.Tensor) -> torch.Tensor:
        gate, value = x.chunk(2, -1)
        return torch.nn.functional.silu(gate).mul_(value)

    return forward


def _rotary_embedding(layer: Any) -> Forward | None:
    angles, size, neox = layer.cos_sin_cache, layer.head_size, layer.is_neox_style
    own, dtype, rotate = layer.forward, angles.dtype, torch.ops._C.rotary_embedding.default

    def forward(positions: torch.Tensor, query: torch.Tensor, key: torch.Tensor | None = None) -> Any:
        if query.dtype is not dtype:
            return own(positions, query, key)
        rotate(positions, query, key, size, angles, neox)
        return query, key

    return forward


def _attention(layer: Any) -> Forward | None:
    impl, name, own = layer.impl, layer.layer_name, layer.forward
    if (
        type(impl) is not CPUAttentionBackendImpl
        or (impl.attn_type, impl.kv_cache_dtype, layer.head_size_v) != (AttentionType.DECODER, "auto", layer.head_size)
        or any(part is not None for part in (impl.sinks, layer.kv_sharing_target_layer_name, layer.query_quant))
        or has_kv_transfer_group()
    ):
        return None
    blocks, heads, block_size, _ = layer.kv_cache.shape
    keys, values = layer.kv_cache.view(blocks, heads, 2 * block_size, -1).chunk(2, 2)
    query_shape, key_shape = (-1, layer.num_heads, layer.head_size), (-1, heads, layer.head_size)

    def forward(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *more: Any, **options: Any) -> Any:
        context = get_forward_context()
        step = context.attn_metadata[name] if isinstance(context.attn_metadata, dict) else None
        if more or options or step is None or key is None or query.shape[:-1] != (step.num_actual_tokens,):
            return own(query, key, value, *more, **options)
        slots, output = context.slot_mapping[name], query.new_empty(query.shape)
        ops.cpu_attn_reshape_and_cache(key.view(key_shape), value.view(key_shape), keys, values, slots, layer.isa)
        ops.cpu_attention_with_kv_cache(
            query=query.view(query_shape),
            key_cache=keys,
            value_cache=values,
            output=output.view(query_shape),
            query_start_loc=step.query_start_loc,
            seq_lens=step.seq_lens,
            scale=impl.scale,
            causal=step.causal,
            alibi_slopes=impl.alibi_slopes,
            sliding_window=impl.sliding_window,
            block_table=step.block_table,
            softcap=impl.logits_soft_cap,
            scheduler_metadata=step.scheduler_metadata,
            s_aux=None,
            dynamic_causal=step.dynamic_causal,
        )
        return output

    return forward


_FAST_PATHS: dict[type, Callable[[Any], Forward | None]] = {
    linear.QKVParallelLinear: _linear,
    linear.MergedColumnParallelLinear: _linear,
    linear.RowParallelLinear: _linear,
    RMSNorm: _norm,
    SiluAndMul: _activation,
    RotaryEmbedding: _rotary_embedding,
    Attention: _attention,
}
