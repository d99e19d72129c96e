"""Whether vLLM's tensor parallelism can cut a model into a number of equal parts.

A config doesn't say which layers are left unquantised, so all count as quantised. That can only give fewer parts.
"""

from math import gcd, lcm
from typing import Any

from ..request.types import Json
from .shape import expert_count, head_size, kv_heads, language_config, positive, text_config

_OTHER_HEADS = ("linear_num_key_heads", "linear_num_value_heads", "mamba_num_heads", "mamba_n_heads")
_MLP_WIDTHS = (
    *("intermediate_size", "intermediate_size_mlp", "ffn_dim", "ffn_hidden_size", "n_inner"),
    *("shared_expert_intermediate_size", "shared_intermediate_size", "moe_shared_expert_intermediate_size"),
)
_VOCABULARY_PADDING = 64
_WEIGHTS_PER_WORD = 8  # AWQ and GPTQ pack 4-bit weights into 32-bit words.
# In these formats, vLLM repeats an expert's scales to make smaller groups, down to this size.
_REGROUPED_FORMATS, _SMALLEST_GROUP = ("awq", "gptq", "fp8"), 32


def splits_into(config: Json, quantization: Json, parts: int) -> bool:
    if parts == 1:
        return True
    text = text_config(config) or language_config(config)
    heads = positive(text.get("num_attention_heads"))
    if not heads or isinstance(text.get("num_key_value_heads"), list):  # Some families give heads by layer.
        return False
    if kv_heads(text) % parts and parts % kv_heads(text):  # With fewer KV heads than parts, each is copied.
        return False
    if 0 < expert_count(text) < parts:
        return False
    inputs, outputs = _scale_block(quantization)
    if not text.get("kv_lora_rank") and max(1, kv_heads(text) // parts) * head_size(text) % outputs:
        return False

    group = lcm(inputs, outputs)
    expert_group = gcd(group, _SMALLEST_GROUP) if quantization.get("quant_method") in _REGROUPED_FORMATS else group
    expert_widths = _sizes(text.get("moe_intermediate_size"))
    shared_experts = positive(text.get("n_shared_experts")) or positive(text.get("num_shared_experts"))
    vocabulary = positive(text.get("vocab_size"))
    counts = [heads, vocabulary + -vocabulary % _VOCABULARY_PADDING, *_sizes(*map(text.get, _OTHER_HEADS))]
    widths = [
        heads * (positive(text.get("v_head_dim")) or head_size(text)),
        *_sizes(*map(text.get, _MLP_WIDTHS)),
        *(width * shared_experts for width in expert_widths),  # Shared experts are one plain MLP.
    ]
    return (
        all(count % parts == 0 for count in counts)
        and all(width % (parts * group) == 0 for width in widths)
        and all(width % (parts * expert_group) == 0 for width in expert_widths)
    )


def _sizes(*values: Any) -> list[int]:
    """The sizes among these values. A value can also be a list, with a size for each layer."""
    return [size for value in values for size in (value if isinstance(value, list) else [value]) if positive(size)]


def _entries(section: Any) -> list[Json]:
    return [entry for entry in section.values() if isinstance(entry, dict)] if isinstance(section, dict) else []


def _scale_block(quantization: Json) -> tuple[int, int]:
    """How many inputs, and how many outputs, of a layer must stay on one GPU because they share a scale or a word."""
    schemes = [quantization, *_entries(quantization.get("dynamic")), *_entries(quantization.get("extra_config"))]
    for scheme in _entries(quantization.get("config_groups")):
        schemes += _entries(scheme)  # Its weights and its activations each have groups.
    inputs = outputs = _WEIGHTS_PER_WORD if quantization.get("quant_method") in ("awq", "gptq") else 1
    for scheme in schemes:
        inputs = lcm(inputs, *_sizes(scheme.get("group_size")))
        block = scheme.get("weight_block_size") or scheme.get("block_structure")
        if isinstance(block, str):  # Older compressed-tensors checkpoints write "128x128".
            block = [int(side) for side in block.split("x") if side.isdecimal() and len(side) < 10]
        if len(sides := _sizes(block)) == 2:
            outputs, inputs = lcm(outputs, sides[0]), lcm(inputs, sides[1])
    return inputs, outputs
