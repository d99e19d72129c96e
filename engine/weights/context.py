"""A model's longest context, and what vLLM must be told to serve all of it."""

from typing import NamedTuple

from ..request.types import Json
from .shape import positive, text_config, text_section

# vLLM takes the least of these, unless the config has a model_max_length.
_LENGTHS = (
    *("max_position_embeddings", "n_positions", "max_seq_len", "seq_length"),
    *("max_target_positions", "max_sequence_length", "max_seq_length", "seq_len"),
)
_LONGROPE = ("longrope", "su")
_YARN = ("yarn", "deepseek_yarn", "deepseek_llama_scaling")
# With any other kind of RoPE, vLLM multiplies the length by the factor.
_ALREADY_SCALED = (*_LONGROPE, *_YARN, "llama3", "proportional")


class Context(NamedTuple):
    tokens: int
    """The model's longest context, or 0 if its config doesn't tell."""
    max_model_len: int
    """The value to pass vLLM for that context. It is -1, except with LongRoPE, where -1 gives the short context.

    vLLM shortens the context to fit its memory only if its config's original_max_model_len is -1.
    """
    hf_overrides: Json
    """The deployment's `hf_overrides`, plus any that the long context needs."""


def model_context(config: Json, engine_args: Json) -> Context:
    overrides = engine_args.get("hf_overrides") or {}
    if not (text := text_config(config, overrides)):
        return Context(0, -1, overrides)
    ropes = _ropes(text)
    if (extended := _yarn_length(text, ropes)) and isinstance(overrides, dict):
        section = text_section(config)
        own = (overrides.get(section) or {}) if section else overrides
        own = {"max_position_embeddings": extended} | own
        overrides = overrides | {section: own} if section else own
        text = text | own

    length = positive(text.get("model_max_length")) or min(filter(None, (positive(text.get(key)) for key in _LENGTHS)))
    if engine_args.get("disable_sliding_window") and text.get("use_sliding_window", True):
        length = min(length, positive(text.get("sliding_window")) or length)
    factors = [factor for rope in ropes if _kind(rope) not in _ALREADY_SCALED and (factor := _factor(rope))]
    if factors and "gemma3" not in str(text.get("model_type")):  # Gemma 3's length includes its factor.
        length = int(length * factors[-1])
    longrope = any(_kind(rope) in _LONGROPE for rope in ropes)
    return Context(length, length if longrope else -1, overrides)


def _ropes(text: Json) -> list[Json]:
    """The RoPE settings: one for the whole model, or one for each kind of layer."""
    rope = text.get("rope_scaling") or text.get("rope_parameters")
    if not isinstance(rope, dict):
        return []
    return [layers for layers in rope.values() if isinstance(layers, dict)] or [rope]


def _kind(rope: Json) -> str:
    return str(rope.get("rope_type") or rope.get("type"))


def _factor(rope: Json) -> float:
    factor = rope.get("factor")
    return factor if isinstance(factor, int | float) and 0 < factor < 2**32 else 0


def _yarn_length(text: Json, ropes: list[Json]) -> int:
    """The length that YaRN reaches, if it was added to a config whose max_position_embeddings stayed short.

    Qwen's model cards say to do that, and vLLM then keeps the short length. A config that already has twice the
    original length or more states its own limit.
    """
    stated = text["max_position_embeddings"]
    for rope in ropes:
        original = positive(rope.get("original_max_position_embeddings"))
        if _kind(rope) in _YARN and stated < min(2, _factor(rope)) * original:
            return int(original * _factor(rope))
    return 0
