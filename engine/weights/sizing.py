"""An estimate of which GPUs hold a model, and how much context is left, from its config and its files' sizes."""

from bisect import bisect_right
from contextlib import suppress
from typing import NamedTuple

from ..limits import Json
from ..settings import Settings
from .formats import Checkpoint

GIB = 2**30
# What each card's driver reports, in GiB. It is less than the size that the card is sold by.
GPUS = {"T4": 14.6, "L4 or A10G": 22.0, "L40S": 44.4, "A100 or H100, 80 GB": 79.2, "H200": 139.8}
_COUNTS = (1, 2, 4, 8)
_UTILIZATION = 0.92  # vLLM's default for gpu_memory_utilization.
_WORKING_BYTES = 2 * GIB  # Activations, the sampler and CUDA graphs, on each GPU.
# One more GPU is better than a context below this.
_USEFUL_CONTEXT = 4096
_SHAPE = ("num_hidden_layers", "num_attention_heads", "hidden_size", "max_position_embeddings")
_WITH_CACHE = ("full_attention", "attention", "sliding_attention", "chunked_attention")


class Fit(NamedTuple):
    gpu: str
    gpus: int
    context: int
    """The longest request, in tokens."""
    cache_tokens: int
    """What all the running requests can hold together, at that length."""


def text_config(config: Json) -> Json | None:
    """The language model's part of a config, or None if its shape can't be told."""
    text = config.get("text_config") or config.get("llm_config") or config
    if not _has_shape(text) and "model_type" in config:
        with suppress(Exception):  # transformers may be missing, and each family's class has errors of its own.
            from transformers import AutoConfig  # Slow, but some configs leave out defaults, or use other names.

            full = AutoConfig.for_model(**config).get_text_config()
            text = full.to_dict() | {name: getattr(full, name, None) for name in _SHAPE}
    return text if _has_shape(text) else None


def _has_shape(config: Json) -> bool:
    return all(isinstance(config.get(name), int) and config[name] > 0 for name in _SHAPE)


class Footprint:
    """A model's memory on a GPU, under these settings."""

    def __init__(self, checkpoint: Checkpoint, text: Json, file_bytes: int, settings: Settings) -> None:
        overrides = settings.engine_args.get("hf_overrides")
        self._text = text | overrides if isinstance(overrides, dict) else text
        self._checkpoint, self._arguments = checkpoint, settings.engine_args
        self._dtype = self._arguments.get("dtype") or settings.dtype
        self._width = 4 if self._dtype in ("float32", "float") else 2
        self.weight_bytes = self._loaded_bytes(file_bytes, settings.quantization in ("8bit", "fp8"))
        self.trained_context = self._trained_context()
        self._wanted = settings.max_model_len

    def fit(self, gpu: str) -> Fit | None:
        """The fewest of this GPU that hold the weights and a useful context, or the one that was asked for."""
        if gpu == "T4" and self._dtype == "bfloat16":
            return None
        given = self._arguments.get("tensor_parallel_size")
        longest = self._wanted or self.trained_context
        for count in [given] if isinstance(given, int) and given > 0 else _COUNTS:
            utilization = self._arguments.get("gpu_memory_utilization")
            share = utilization if isinstance(utilization, int | float) else _UTILIZATION
            free = GPUS[gpu] * GIB * share - _WORKING_BYTES - self.weight_bytes / count
            context = self._longest_within(free, longest, count)
            if self._checkpoint.splits_into(count) and context >= (self._wanted or min(longest, _USEFUL_CONTEXT)):
                return Fit(gpu, count, context, int(context * free / max(1, self._cache_bytes(context, count))))
        return None

    def _loaded_bytes(self, file_bytes: int, to_8bit: bool) -> int:
        text, checkpoint = self._text, self._checkpoint
        embeddings = text.get("vocab_size", 0) * text["hidden_size"] * (1 if text.get("tie_word_embeddings") else 2)
        if checkpoint.format == "exl2":  # It is converted to plain weights, whose number the config gives.
            hidden, heads = text["hidden_size"], text["num_attention_heads"]
            attention = 2 * self._head_size * (heads + (text.get("num_key_value_heads") or heads))
            mlp = 3 * text.get("intermediate_size", 4 * hidden) * (text.get("num_local_experts") or 1)
            weights = embeddings + text["num_hidden_layers"] * hidden * (attention + mlp)
        elif checkpoint.format == "plain":
            saved = {config.get(key) for config in (checkpoint.config, text) for key in ("dtype", "torch_dtype")}
            weights = file_bytes // (4 if "float32" in saved else 2)
        else:
            return file_bytes
        return int(weights + min(embeddings, weights) * (self._width - 1) if to_8bit else weights * self._width)

    def _trained_context(self) -> int:
        rope = self._text.get("rope_parameters") or self._text.get("rope_scaling") or {}
        kind, context = rope.get("rope_type") or rope.get("type"), self._text["max_position_embeddings"]
        if kind in ("yarn", "linear", "dynamic") and "gemma3" not in self._text.get("model_type", ""):
            original = rope.get("original_max_position_embeddings", context) if kind == "yarn" else context
            return int(original * rope.get("factor", 1))
        return int(context)

    @property
    def _head_size(self) -> int:
        return int(self._text.get("head_dim") or self._text["hidden_size"] // self._text["num_attention_heads"])

    def _cache_bytes(self, tokens: int, count: int) -> int:
        """The KV cache of one request on each GPU. State-space and linear layers have none that grows."""
        text = self._text
        if text.get("kv_lora_rank"):  # Latent attention keeps one vector a token, and each GPU has all of it.
            values = text["kv_lora_rank"] + text.get("qk_rope_head_dim", 0)
        else:
            heads = 1 if text.get("multi_query") else text.get("num_key_value_heads") or text["num_attention_heads"]
            values = 2 * self._head_size * max(1, heads // count)
        window = min(tokens, text.get("sliding_window") or tokens)
        kinds = text.get("layer_types") or ["full_attention"] * text["num_hidden_layers"]
        held = sum(window if kind == "sliding_attention" else tokens for kind in kinds if kind in _WITH_CACHE)
        return int(held * values * (1 if "fp8" in str(self._arguments.get("kv_cache_dtype")) else self._width))

    def _longest_within(self, free: float, longest: int, count: int) -> int:
        return bisect_right(range(1, longest + 1), free, key=lambda tokens: self._cache_bytes(tokens, count))
