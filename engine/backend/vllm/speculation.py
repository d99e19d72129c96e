"""Which kind of speculation an engine uses, and vLLM's config for it."""

from ...request.types import Json
from ...settings import Device, Settings
from ...weights.fetch import Prepared
from ...weights.kv_cache import has_recurrent_state
from ...weights.shape import language_config, positive
from ..drafting import CPU_COSTS, GPU_COSTS, MAX_DRAFT_TOKENS, Costs
from . import cpu

# The CPU's vLLM refuses speculation with these, or has never checked drafts with them.
_RULE_OUT_DEFAULT = {"pipeline_parallel_size", "nnodes", "data_parallel_size", "async_scheduling", "logits_processors"}
_BATCH_SIZES = {"max_num_batched_tokens", "max_num_seqs"}  # With adapters, they could leave no room for a draft.
_SMALLEST_GPU_STEP = 2048  # vLLM's default `max_num_batched_tokens` depends on the card.
_NGRAM = {"method": "ngram_gpu", "prompt_lookup_min": 2, "prompt_lookup_max": 4}


def choose_speculation(settings: Settings, prepared: Prepared, device: Device) -> str:
    """`off`, `auto`, `ngram`, `draft_model`, or `engine_args` where those have a config of their own."""
    if "speculative_config" in settings.engine_args:
        return "engine_args" if settings.engine_args["speculative_config"] else "off"
    if prepared.draft:
        return "draft_model"
    if settings.speculation == "ngram" and device == "cpu" and cpu.drafts_config():
        return "auto"  # vLLM's own proposer compiles for seconds at each start, and its drafts have one length.
    if settings.speculation:
        return settings.speculation
    ruled_out = _RULE_OUT_DEFAULT | _BATCH_SIZES if prepared.max_loras else _RULE_OUT_DEFAULT
    # A recurrent layer needs a copy of its state for each draft token.
    suits = not settings.engine_args.keys() & ruled_out and not has_recurrent_state(language_config(prepared.config))
    return "auto" if device == "cpu" and suits else "off"


def draft_costs(speculation: str, device: Device) -> Costs | None:
    """None if Spout doesn't choose the drafts."""
    return None if speculation != "auto" else CPU_COSTS if device == "cpu" else GPU_COSTS


def speculation_arguments(settings: Settings, prepared: Prepared, device: Device, others: Json) -> Json:
    """`others` are the engine's other arguments."""
    config: Json
    most = _room_for_drafts(others) if prepared.max_loras else MAX_DRAFT_TOKENS
    match choose_speculation(settings, prepared, device):
        case "auto":
            # vLLM captures CUDA graphs for the draft lengths in this table, and most steps have no draft.
            lengths = {"num_speculative_tokens_per_batch_size": [[1, 1, most], [2, 2, 0]]}
            config = (device == "cpu" and cpu.drafts_config()) or _NGRAM | lengths
            return {"speculative_config": config | {"num_speculative_tokens": most}}
        case "ngram":
            config = _NGRAM
        case "draft_model" if prepared.draft:
            config = {"method": "draft_model", "model": str(prepared.draft.folder)}
        case _:
            return {}
    most = min(most, 3)
    # A batch above 16 is compute-bound, so verifying a draft token costs as much as decoding one.
    lengths = {"num_speculative_tokens_per_batch_size": [[1, 16, most], [17, 17, 0]]}
    return {"speculative_config": config | lengths | {"num_speculative_tokens": most}}


def _room_for_drafts(arguments: Json) -> int:
    """With adapters, vLLM doesn't start unless a step has room for a whole draft in every sequence."""
    step = positive(arguments.get("max_num_batched_tokens")) or _SMALLEST_GPU_STEP
    return max(1, min(MAX_DRAFT_TOKENS, step // (positive(arguments["max_num_seqs"]) or 1) - 1))
