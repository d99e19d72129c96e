"""What vLLM 0.32's CPU worker needs in order to work. Importing this module applies it all.

Each patch in this folder has a test in tests/unit/test_patches.py that fails once vLLM no longer needs it.
"""

from typing import Any

import torch
from llvmlite.binding import ffi
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.auto_awq import AutoAWQConfig
from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQConfig
from vllm.platforms import PlatformEnum
from vllm.v1.sample import rejection_sampler
from vllm.v1.worker.cpu_model_runner import CPUModelRunner
from vllm.v1.worker.cpu_worker import CPUWorker

from . import eager, lora, speed
from .kernels import Int4Kernel, Int8Config

_compile_or_warm_up = CPUWorker.compile_or_warm_up_model
_sample_tokens = CPUModelRunner.sample_tokens
_can_implement = linear.CPUWNA16LinearKernel.can_implement


class Extension:
    """Naming this as `worker_extension_cls` makes each worker import the module."""


def _warm_up(worker: Any) -> Any:
    runner = worker.model_runner
    if worker.parallel_config.pipeline_parallel_size > 1 and runner.intermediate_tensors is None:
        # In eager mode vLLM skips the trial run that makes these, and a pipeline dies. It can go once they're made.
        make = runner.model.make_empty_intermediate_tensors
        runner.intermediate_tensors = make(runner.max_num_tokens, runner.dtype, runner.device)
    if worker.model_config.enforce_eager:
        eager.install_fast_paths(runner.model)
    speed.keep_buffers()
    return _compile_or_warm_up(worker)


def _sample_sparing_seeds(runner: Any, *arguments: Any) -> Any:
    """Keep a seeded request's generator out of the steps that prefill only a part of its prompt.

    vLLM would rewind it with a call that only CUDA has, and die. This can go once it rewinds CPU generators.
    """
    generators = runner.input_batch.generators
    aside = {row: generators.pop(row) for row in list(generators) if runner.discard_request_mask.np[row]}
    try:
        return _sample_tokens(runner, *arguments)
    finally:
        generators.update(aside)


def _only_where_faster(config: Any) -> Any:
    """Say whether vLLM's 4-bit kernel takes a layer. Without AMX, ours is faster at every batch size."""
    if config.act_type == torch.bfloat16 and torch.cpu._is_amx_tile_supported():
        return _can_implement(config)
    return False, "it needs AMX and bfloat16 to be fast, and has no float32 version"


def _for_each_draft(
    values: torch.Tensor, ends: torch.Tensor, _total: int, replace_from: int = 0, replace_to: int = 0
) -> torch.Tensor:
    """Repeat each request's temperature, top-k or top-p for the tokens that speculation has drafted for it.

    vLLM fills a copy of its result and returns unset memory, so sampling dies. This can go once that is fixed.
    """
    counts = ends.diff(prepend=ends.new_zeros(1))
    return values.masked_fill(values == replace_from, replace_to).repeat_interleave(counts)


# vLLM calls `vars` on every global of every module, and llvmlite answers that with a function, which ends the start.
# This can go once either is more careful.
ffi.lib._fntab["__dict__"] = {}

# vLLM's own 4-bit kernel needs AVX-512 and 16-bit inputs, yet accepts the work without and crashes at the first token.
# This can go once it declines, or has a build for AVX2 and float32.
if not torch.cpu._is_avx512_bf16_supported():
    linear._POSSIBLE_KERNELS[PlatformEnum.CPU].clear()
linear.CPUWNA16LinearKernel.can_implement = staticmethod(_only_where_faster)
for _config in (AutoAWQConfig, AutoGPTQConfig):
    _config.get_supported_act_dtypes = classmethod(lambda _: [torch.float32, torch.bfloat16, torch.float16])
linear.register_linear_kernel(Int4Kernel, PlatformEnum.CPU)
register_quantization_config(Int8Config.get_name())(Int8Config)

CPUWorker.compile_or_warm_up_model = _warm_up
CPUModelRunner.sample_tokens = _sample_sparing_seeds
rejection_sampler.expand_batch_to_tokens = _for_each_draft
lora.install()
speed.install()
