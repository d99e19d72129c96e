"""A language model's dimensions, from its config.json."""

from contextlib import suppress
from copy import deepcopy
from typing import Any

from ..request.types import Json

_SHAPE = ("num_hidden_layers", "num_attention_heads", "hidden_size", "max_position_embeddings")
_KV_HEADS = ("n_head_kv", "num_kv_heads", "num_key_value_heads", "multi_query_group_num", "num_attention_groups")
_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")


def positive(value: Any) -> int:
    """A size from a config, or 0 if the value is not one."""
    return value if type(value) is int and value > 0 else 0


def text_section(config: Json) -> str | None:
    """The key under which a vision model's config keeps its language model's."""
    return next((name for name in ("text_config", "llm_config") if isinstance(config.get(name), dict)), None)


def language_config(config: Json) -> Json:
    return config[section] if (section := text_section(config)) else config


def text_config(config: Json, overrides: Any = None) -> Json | None:
    """The language model's whole config, with vLLM's `hf_overrides` applied. None if its shape can't be told."""
    text = language_config(config)
    if not _has_shape(text) and "model_type" in config:
        with suppress(Exception):  # transformers may be missing, and each family's class has errors of its own.
            from transformers import AutoConfig  # Slow, but some configs leave out defaults, or use other names.

            full = AutoConfig.for_model(**deepcopy(config)).get_text_config()
            text = full.to_dict() | {name: getattr(full, name, None) for name in _SHAPE}
    if isinstance(overrides, dict):
        own = language_config(overrides)
        if "rope_parameters" in own:  # It replaces the config's, which may stand under the older name.
            text = text | {"rope_scaling": None}
        text = text | own
    return text if _has_shape(text) else None


def _has_shape(config: Json) -> bool:
    return all(positive(config.get(name)) for name in _SHAPE)


def _first(text: Json, names: tuple[str, ...]) -> int:
    return next(filter(None, (positive(text.get(name)) for name in names)), 0)


def kv_heads(text: Json) -> int:
    if text.get("multi_query") and not text.get("new_decoder_architecture"):  # Newer Falcons ignore the flag.
        return 1
    return _first(text, (*_KV_HEADS, "num_attention_heads"))


def head_size(text: Json) -> int:
    return positive(text.get("head_dim")) or positive(text.get("hidden_size")) // text["num_attention_heads"]


def expert_count(text: Json) -> int:
    return _first(text, _EXPERT_COUNTS)
