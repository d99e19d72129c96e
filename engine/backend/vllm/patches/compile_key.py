"""Keys compiled code and the memory profile by what the model is, and not by where it lies."""

import json
from typing import Any

from vllm.config import ModelConfig

from ....request.types import Json
from ....weights.fetch import Prepared
from ....weights.identity import digest
from ....weights.tensors import read_headers
from .target import Target, check

_FACTORS = Target("vllm.config:ModelConfig.compile_factors", "self")
# These change what fits in memory, and vLLM's key leaves them out. It would apply the profile of their old values.
_MEMORY_ARGUMENTS = (
    *("gpu_memory_utilization", "enforce_eager", "enable_prefix_caching", "max_num_seqs", "logprobs_mode"),
    *("mm_processor_kwargs", "mm_encoder_tp_mode", "skip_mm_profiling", "speculative_config"),
)


class MovableModelConfig(ModelConfig):
    """It can go once vLLM leaves the model's path out of its key."""

    def compile_factors(self) -> Json:
        return {name: factor for name, factor in super().compile_factors().items() if name != "model"}


def key_by_content(config: Any, prepared: Prepared, arguments: Json) -> None:
    """The tensors' layout takes the path's place. Their values are inputs of the compiled code, and no part of it."""
    if not isinstance(config.additional_config, dict):
        return
    check([_FACTORS])
    memory = {name: arguments.get(name) for name in _MEMORY_ARGUMENTS}
    if prepared.draft:
        memory["speculative_config"] = (memory["speculative_config"] or {}) | {"model": prepared.draft.config}
    tensors = read_headers([*prepared.files, *(prepared.draft.files if prepared.draft else ())])
    layout = sorted((name, tensor.dtype, tensor.shape) for name, tensor in tensors.items())
    facts = json.dumps([prepared.config, prepared.quantization, layout, memory], default=str)
    config.additional_config = config.additional_config | {"spout": digest([facts.encode()])}
    if tensors:  # Only safetensors tell their layout.
        config.model_config.__class__ = MovableModelConfig
