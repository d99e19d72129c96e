"""Every change that Spout makes to vLLM 0.32's CPU worker. Importing this module applies them."""

import ctypes
from typing import Any

import torch
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers import utils as layer_utils
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.auto_awq import AutoAWQConfig
from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQConfig
from vllm.platforms import PlatformEnum
from vllm.v1.sample import sampler
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.cpu_model_runner import CPUModelRunner
from vllm.v1.worker.cpu_worker import CPUWorker

from ..weights.cpu_kernels import Int4Kernel, Int8Config, pack_as_half

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

_compile_or_warm_up = CPUWorker.compile_or_warm_up_model
_sample_tokens = CPUModelRunner.sample_tokens
_dispatch_dense = layer_utils.dispatch_cpu_unquantized_gemm
_filter_by_sorting = topk_topp_sampler.apply_top_k_top_p
_gather_logprobs = sampler.Sampler.gather_logprobs


class Extension:
    """Naming this as `worker_extension_cls` makes each worker import the module."""


def _warm_up(worker: Any) -> Any:
    """From here on, have malloc keep a step's buffers, which it would hand back and fault in again each layer."""
    libc = ctypes.CDLL(None)
    libc.malloc_trim(0)
    libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
    libc.mallopt(_M_TRIM_THRESHOLD, 128 * 2**20)
    return _compile_or_warm_up(worker)


def _sample_sparing_seeds(runner: Any, *arguments: Any) -> Any:
    """Keep a seeded request's generator out of the steps that prefill only a part of its prompt."""
    generators = runner.input_batch.generators
    aside = {row: generators.pop(row) for row in list(generators) if runner.discard_request_mask.np[row]}
    try:
        return _sample_tokens(runner, *arguments)
    finally:
        generators.update(aside)


def _dispatch_half(layer: Any, remove_weight: bool) -> None:
    if not pack_as_half(layer):
        _dispatch_dense(layer, remove_weight)
    elif remove_weight:
        layer.weight = torch.nn.Parameter(torch.empty(0), requires_grad=False)


def _filter_top(logits: torch.Tensor, k: torch.Tensor | None, p: torch.Tensor | None) -> torch.Tensor:
    """vLLM sorts the whole vocabulary for top-p, even where top-k leaves only a few tokens."""
    if k is None or p is None:
        return _filter_by_sorting(logits, k, p)
    few = k <= 1024
    whole = ~few & ((k < logits.shape[1]) | (p < 1))
    if whole.any():
        logits[whole] = _filter_by_sorting(logits[whole], k[whole], p[whole])
    if few.any():
        rows = logits[few]
        top, tokens = rows.topk(int(k[few].max()))
        logits[few] = rows.fill_(-torch.inf).scatter_(1, tokens, _filter_by_sorting(top, k[few], p[few]))
    return logits


def _gather_unsorted(logprobs: torch.Tensor, count: int, token_ids: torch.Tensor) -> Any:
    """For a mix, vLLM sorts every row of the batch whole. Only /v1's top 20 need any order."""
    size = logprobs.shape[1]
    if count < size:
        return _gather_logprobs(logprobs, count, token_ids)
    top = _gather_logprobs(logprobs, min(size, 128), token_ids)
    every = torch.arange(size, dtype=torch.int32).expand(len(logprobs), size)
    return top._replace(
        logprob_token_ids=torch.cat((top.logprob_token_ids, every), 1), logprobs=torch.cat((top.logprobs, logprobs), 1)
    )


def _count_greater(logprobs: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """vLLM compiles this line on first use, which takes many seconds and a C++ compiler."""
    return (logprobs >= values).sum(-1)


# Its own 4-bit kernel needs AVX-512, yet accepts the work without and crashes at the first token.
# This can go once it declines, or has an AVX2 build.
_kernels = linear._POSSIBLE_KERNELS[PlatformEnum.CPU]
if not torch.cpu._is_avx512_bf16_supported():
    _kernels.clear()
    for _config in (AutoAWQConfig, AutoGPTQConfig):
        _config.get_supported_act_dtypes = classmethod(lambda _: [torch.float32, torch.bfloat16, torch.float16])
linear.register_linear_kernel(Int4Kernel, PlatformEnum.CPU)
register_quantization_config(Int8Config.get_name())(Int8Config)

# After such a step vLLM rewinds the generator with a call that only CUDA has, and dies. This can go when it doesn't.
CPUModelRunner.sample_tokens = _sample_sparing_seeds

# These are for speed alone, and each can go once vLLM is as quick without it.
CPUWorker.compile_or_warm_up_model = _warm_up
layer_utils.dispatch_cpu_unquantized_gemm = _dispatch_half
topk_topp_sampler.apply_top_k_top_p = _filter_top
sampler.Sampler.gather_logprobs = staticmethod(_gather_unsorted)
sampler.batched_count_greater_than = _count_greater
