"""Gives vLLM's CPU worker Spout's kernels. Importing this module applies it all."""

from importlib import import_module
from typing import Any

import torch
from llvmlite.binding import ffi
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.platforms import PlatformEnum

from ..patches.target import Target
from . import has_v1_runner, lora
from .kernels import Int4Kernel, Int8Config

_CAN_IMPLEMENT = Target("vllm.model_executor.kernels.linear:CPUWNA16LinearKernel.can_implement", "c")
_DTYPES = (
    Target("vllm.model_executor.layers.quantization.auto_awq:AutoAWQConfig.get_supported_act_dtypes", ""),
    Target("vllm.model_executor.layers.quantization.auto_gptq:AutoGPTQConfig.get_supported_act_dtypes", ""),
)
_can_implement = _CAN_IMPLEMENT.get()


class Extension:
    """Naming this as `worker_extension_cls` makes each worker import the module."""


def _only_where_faster(config: Any) -> Any:
    """Say whether vLLM's 4-bit kernel takes a layer. Without AMX, ours is faster at every batch size."""
    if config.act_type == torch.bfloat16 and torch.cpu._is_amx_tile_supported():
        return _can_implement(config)
    return False, "it needs AMX and bfloat16 to be fast, and has no float32 version"


# vLLM calls `vars` on every module's globals. On llvmlite's `ffi.lib` that gives no dict, and the start crashes.
# This can go once vLLM checks the result, or llvmlite returns a dict.
ffi.lib._fntab["__dict__"] = {}

# vLLM's 4-bit kernel needs AVX-512 and 16-bit inputs, but is chosen without them and crashes at the first token.
# This can go once it declines, or has a build for AVX2 and float32.
if not torch.cpu._is_avx512_bf16_supported():
    linear._POSSIBLE_KERNELS[PlatformEnum.CPU].clear()
_CAN_IMPLEMENT.set(staticmethod(_only_where_faster))
for _target in _DTYPES:
    _target.set(classmethod(lambda _: [torch.float32, torch.bfloat16, torch.float16]))
linear.register_linear_kernel(Int4Kernel, PlatformEnum.CPU)
register_quantization_config(Int8Config.get_name())(Int8Config)
lora.install()
if has_v1_runner():
    import_module(".v1.worker", __package__)
