"""vLLM's linear layers on a CPU, as packed matrices: 4-bit, 8-bit and half-size float32."""

from typing import Any

import torch
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.kernels.linear.mixed_precision.MPLinearKernel import MPLinearKernel
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.quantization.online.fp8 import OnlineLinearBase
from vllm.model_executor.parameter import permute_param_layout_
from vllm.model_executor.utils import replace_parameter
from vllm.scalar_type import scalar_types

from .matrix import PackedMatrix, unsupported_shape

_TRACED: list[PackedMatrix] = []


@torch.library.custom_op("spout::multiply", mutates_args=())
def _traced_multiply(x: torch.Tensor, bias: torch.Tensor | None, matrix: int, outputs: int) -> torch.Tensor:
    """Wraps `PackedMatrix.multiply` in a custom op, because torch.compile can't trace its ctypes call."""
    return _TRACED[matrix].multiply(x, bias)


_traced_multiply.register_fake(lambda x, _bias, _matrix, outputs: x.new_empty(*x.shape[:-1], outputs))


def _attach(layer: Any, matrix: PackedMatrix) -> None:
    layer.packed, layer.multiply = matrix, matrix.multiply
    config = get_current_vllm_config_or_none()
    if not (config and config.model_config.enforce_eager):
        index, outputs = len(_TRACED), matrix.outputs
        _TRACED.append(matrix)
        layer.multiply = lambda x, bias: _traced_multiply(x, bias, index, outputs)


def _nibbles(words: torch.Tensor) -> torch.Tensor:
    """Unpack the eight 4-bit values of each int32 along the last dimension, lowest first."""
    octets = words.contiguous().view(torch.uint8)
    return torch.stack((octets & 15, octets >> 4), -1).flatten(-2)


class Int4Kernel(MPLinearKernel):
    """AWQ, GPTQ and compressed-tensors weights, which stay 4-bit in memory."""

    @classmethod
    def get_min_capability(cls) -> int:
        return -1

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        if config.weight_type not in (scalar_types.uint4, scalar_types.uint4b8):
            return False, "on a CPU, only 4-bit integer weights run"
        inputs, outputs = config.partition_weight_shape
        reason = unsupported_shape(outputs, inputs, config.group_size)
        return not reason, reason

    def process_weights_after_loading(self, layer: Any) -> None:
        words, scales, zeros = self._get_weight_params(layer)
        words = permute_param_layout_(words, input_dim=1, output_dim=0).data
        scales = permute_param_layout_(scales, input_dim=1, output_dim=0).data
        if self.config.zero_points:
            zeros = _nibbles(permute_param_layout_(zeros, input_dim=0, output_dim=1).data).T
        else:
            zeros = torch.full_like(scales, 8)
        _attach(layer, PackedMatrix(4, words, scales, zeros))
        for name in filter(None, (self.w_q_name, self.w_s_name, self.w_zp_name)):
            # Empty and not None, because LoRA asks a layer's weights for their device.
            setattr(layer, name, torch.nn.Parameter(torch.empty(0), requires_grad=False))

    def apply_weights(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
        return layer.multiply(x, bias)


class Int8Method(OnlineLinearBase):
    """Quantises each layer to 8 bits, with a scale for each output, as soon as it has loaded."""

    def process_weights_after_loading(self, layer: Any) -> None:
        if hasattr(layer, "packed"):  # vLLM calls this again when the whole model has loaded.
            return
        weight = layer.weight.float()
        if reason := unsupported_shape(*weight.shape):
            raise ValueError(reason)
        scales = weight.abs().amax(1, keepdim=True).clamp(min=1e-12) / 127
        words = ((weight / scales).round() + 128).byte().view(torch.int32)
        _attach(layer, PackedMatrix(8, words, scales, torch.full_like(scales, 128)))
        replace_parameter(layer, "weight", torch.empty(0))

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
        return layer.multiply(x, bias)


class Int8Config(QuantizationConfig):
    """Registers `Int8Method` as a quantisation method that the engine arguments can name."""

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
    if weight.dtype != torch.float32 or weight.ndim != 2 or weight.is_meta or unsupported_shape(*weight.shape):
        return False
    halves = weight.half()
    blocks = zip(halves.split(256), weight.split(256), strict=True)
    if any((rounded - exact).abs().max() > 2**-25 for rounded, exact in blocks):
        return False
    _attach(layer, PackedMatrix(16, halves))
    multiply = layer.multiply
    layer.cpu_linear = lambda x, _weight, bias: multiply(x, bias)
    return True
