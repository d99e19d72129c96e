"""Linear layers for CPUs, on torch's own kernels: 4-bit, 8-bit and half-size float32."""

from typing import Any

import torch
from vllm.model_executor.kernels.linear.mixed_precision.MPLinearKernel import MPLinearKernel
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.quantization.online.fp8 import OnlineLinearBase
from vllm.model_executor.parameter import permute_param_layout_
from vllm.model_executor.utils import replace_parameter
from vllm.scalar_type import scalar_types

_GROUP_SIZES = (256, 128, 64, 32)


def _nibbles(words: torch.Tensor) -> torch.Tensor:
    """Unpack the eight 4-bit values of each int32 along the last dimension, lowest first."""
    octets = words.contiguous().view(torch.uint8)
    return torch.stack((octets & 15, octets >> 4), -1).flatten(-2)


def _finish(product: torch.Tensor, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    product = product.to(x.dtype).view(*x.shape[:-1], -1)
    return product if bias is None else product + bias


def _rows(x: torch.Tensor) -> torch.Tensor:
    """torch's integer kernels are fast only on bfloat16 input."""
    return x.reshape(-1, x.shape[-1]).bfloat16().contiguous()


class Int4Kernel(MPLinearKernel):
    """AWQ, GPTQ and compressed-tensors weights, which stay 4-bit in memory."""

    @classmethod
    def get_min_capability(cls) -> int:
        return -1

    @staticmethod
    def _group_size(config: Any) -> int | None:
        """The largest of torch's group sizes that divides the checkpoint's."""
        inputs = config.partition_weight_shape[0]
        group = config.group_size if config.group_size > 0 else inputs
        return next((size for size in _GROUP_SIZES if group % size == 0 and inputs % group == 0), None)

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        if config.weight_type not in (scalar_types.uint4, scalar_types.uint4b8):
            return False, "on a CPU, only 4-bit integer weights run"
        if not cls._group_size(config) or config.partition_weight_shape[1] % 16:
            return False, "on a CPU, groups must be a multiple of 32 wide, and outputs a multiple of 16"
        return True, None

    def process_weights_after_loading(self, layer: Any) -> None:
        packed, scales, zeros = self._get_weight_params(layer)
        values = _nibbles(permute_param_layout_(packed, input_dim=1, output_dim=0).data)
        scales = permute_param_layout_(scales, input_dim=0, output_dim=1).data.float()
        # torch computes (value - 8) * scale + offset.
        offsets = torch.zeros_like(scales)
        if self.config.zero_points:
            offsets = (8 - _nibbles(permute_param_layout_(zeros, input_dim=0, output_dim=1).data).float()) * scales
        self._size = self._group_size(self.config) or 0
        groups = torch.stack((scales, offsets), -1).repeat_interleave(values.shape[1] // self._size // len(scales), 0)
        replace_parameter(layer, self.w_q_name, torch._convert_weight_to_int4pack_for_cpu(values.int(), 1))
        replace_parameter(layer, self.w_s_name, groups.bfloat16().contiguous())
        if self.w_zp_name:
            setattr(layer, self.w_zp_name, None)

    def apply_weights(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        packed, groups = getattr(layer, self.w_q_name), getattr(layer, self.w_s_name)
        return _finish(torch._weight_int4pack_mm_for_cpu(_rows(x), packed, self._size, groups), x, bias)


class Int8Method(OnlineLinearBase):
    """Quantises each layer to int8, with a scale for each output, as soon as it has loaded."""

    def process_weights_after_loading(self, layer: Any) -> None:
        if layer.weight.dtype == torch.int8:  # vLLM calls this again when the whole model has loaded.
            return
        weight = layer.weight.float()
        if weight.shape[1] % 16:
            raise ValueError(f"8bit on a CPU needs layers a multiple of 16 wide, not {weight.shape[1]}")
        scales = (weight.abs().amax(1).clamp(min=1e-12) / 127).bfloat16()
        replace_parameter(layer, "weight", (weight / scales[:, None]).round().clamp(-127, 127).to(torch.int8))
        replace_parameter(layer, "weight_scale", scales)

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return _finish(torch._weight_int8pack_mm(_rows(x), layer.weight, layer.weight_scale), x, bias)


class Int8Config(QuantizationConfig):
    """Gives vLLM `Int8Method` under a name."""

    @classmethod
    def get_name(cls) -> str:
        return "spout_int8"

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.float32, torch.bfloat16, torch.float16]

    @classmethod
    def get_min_capability(cls) -> int:
        return -1

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Int8Config":
        return cls()

    def get_quant_method(self, layer: Any, prefix: str) -> Int8Method | None:
        return Int8Method() if isinstance(layer, LinearBase) else None


def pack_as_half(layer: Any) -> bool:
    """Store a float32 layer in 16 bits if it came from 16, and still compute in float32.

    Decoding is bound by memory traffic, which this halves. No weight moves by more than 2**-25.
    """
    weight = layer.weight.data
    if weight.dtype != torch.float32 or weight.ndim != 2 or weight.is_meta:
        return False
    if "fbgemm" not in torch.backends.quantized.supported_engines:
        return False
    if any((block.half().float() - block).abs().max() > 2**-25 for block in weight.split(512)):
        return False
    packed = torch.ops.quantized.linear_prepack_fp16(weight, None)
    multiply = torch.ops.quantized.linear_dynamic_fp16.default

    def linear(x: torch.Tensor, _weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        product: torch.Tensor = multiply(x, packed)
        return product if bias is None else product + bias

    layer.cpu_linear = linear
    return True
