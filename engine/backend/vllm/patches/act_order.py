"""Act-order checkpoints, which vLLM refuses on every device. Importing this module makes it load them.

With act-order, the inputs that share a scale are scattered, and `g_idx` names each input's group. Sorted by it, the
weights are an ordinary grouped matrix that any kernel takes, if the activations are put in the same order.
This can go once vLLM reads `g_idx` again.
"""

from copy import deepcopy
from typing import Any

import torch
from vllm.distributed import tensor_model_parallel_all_gather
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearMethodBase, register_weight_loader_v2_supported_method
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQConfig, AutoGPTQLinearMethod
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
    CompressedTensorsLinearMethod,
)
from vllm.model_executor.models.utils import WeightsMapper

from ....request.types import Json
from ....weights.formats import act_order_schemes, has_act_order


def reorder_rows(words: torch.Tensor, order: torch.Tensor, bits: int) -> torch.Tensor:
    """The rows `order` of a matrix whose rows are packed into int32 words, lowest first. It is never unpacked whole."""
    per_word = 32 // bits
    result = words.new_zeros(len(order) // per_word, words.shape[1])
    values = torch.empty_like(result)
    for place, rows in enumerate(order.view(-1, per_word).T):
        torch.index_select(words, 0, rows // per_word, out=values)
        values >>= (rows % per_word * bits).int()[:, None]
        values &= 2**bits - 1
        values <<= place * bits
        result |= values
    return result


@register_weight_loader_v2_supported_method
class ActOrderLinearMethod(LinearMethodBase):
    """Wraps vLLM's method for a grouped layer. LoRA adds to the result from outside, and sees the original order."""

    def __init__(self, grouped: Any, prefix: str, g_idx_name: str) -> None:
        self._grouped, self._prefix, self._g_idx_name = grouped, prefix, g_idx_name
        self._loaded = False

    def create_weights(self, layer: Any, *sizes: Any, **options: Any) -> None:
        self._grouped.create_weights(layer, *sizes, **options)
        self.kernel = getattr(layer, "scheme", self._grouped).kernel
        inputs = self.kernel.config.full_weight_shape[0]
        self._split = self.kernel.config.partition_weight_shape[0] < inputs
        g_idx = torch.nn.Parameter(torch.empty(inputs, dtype=torch.int32), requires_grad=False)
        g_idx.weight_loader = self._load_g_idx
        layer.register_parameter(self._g_idx_name, g_idx)

    def _load_g_idx(self, g_idx: torch.Tensor, loaded: torch.Tensor, *_shard: Any, **_options: Any) -> None:
        """A fused layer loads a `g_idx` from each of its matrices. They share an input, so GPTQ orders them alike."""
        if loaded.shape != g_idx.shape:
            raise self._refusal(f"has the shape {list(loaded.shape)}, and the layer has {len(g_idx)} inputs")
        if self._loaded and not torch.equal(g_idx.data, loaded.to(g_idx)):
            raise self._refusal("differs between the matrices that vLLM fuses into this layer, which need one order")
        g_idx.data.copy_(loaded)
        self._loaded = True

    def process_weights_after_loading(self, layer: Any) -> None:
        order = self._sort_inputs(getattr(layer, self._g_idx_name).data)
        delattr(layer, self._g_idx_name)
        if order is not None:
            weights = getattr(layer, self.kernel.w_q_name)
            own = weights.data.movedim(weights.input_dim, 0)
            words = own.contiguous()
            if self._split:
                # After sorting, this rank's rows may have been loaded on any rank, so gather them all.
                # The words are viewed as floats, because the CPU's all-gather takes no integers.
                words = tensor_model_parallel_all_gather(words.view(torch.float32), 0).view(torch.int32)
                order = order.chunk(layer.tp_size)[layer.tp_rank].clone()
            own.copy_(reorder_rows(words, order, self.kernel.config.weight_type.size_bits))
        layer.register_buffer("input_order", order, persistent=False)
        self._grouped.process_weights_after_loading(layer)

    def _sort_inputs(self, g_idx: torch.Tensor) -> torch.Tensor | None:
        """The inputs in the order of their groups. None if they already are, as with GPTQ's `static_groups`."""
        if not self._loaded:
            raise self._refusal("is missing, and the checkpoint's settings say that it has act-order")
        size = self.kernel.config.group_size if self.kernel.config.group_size > 0 else len(g_idx)
        groups, order = g_idx.sort(stable=True)
        if not torch.equal(groups, torch.arange(len(g_idx), dtype=g_idx.dtype, device=g_idx.device) // size):
            raise self._refusal(f"doesn't put {size} inputs in each group, as the checkpoint's group_size says")
        return None if torch.equal(groups, g_idx) else order

    def _refusal(self, problem: str) -> ValueError:
        return ValueError(f"{self._prefix}.{self._g_idx_name} {problem}. Choose another revision or checkpoint.")

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
        if layer.input_order is not None:
            if self._split:
                x = tensor_model_parallel_all_gather(x.contiguous())
            x = x.index_select(-1, layer.input_order)
        return self._grouped.apply(layer, x, bias)


def _refuse_experts(layer: Any, prefix: str) -> None:
    if isinstance(layer, RoutedExperts):
        raise ValueError(f"{prefix} is a mixture of experts, which can't run with act-order.")


class ActOrderGPTQConfig(AutoGPTQConfig):
    """GPTQ with `desc_act`. Other GPTQ checkpoints get vLLM's own class."""

    @classmethod
    def from_config(cls, config: Json) -> Any:
        if not has_act_order(config):
            return AutoGPTQConfig.from_config(config)
        rules = {pattern: (rule or {}) | {"desc_act": False} for pattern, rule in (config.get("dynamic") or {}).items()}
        return super().from_config(config | {"desc_act": False, "dynamic": rules})

    @staticmethod
    def get_checkpoint_weight_mapper() -> Any:
        return WeightsMapper()  # vLLM's own mapper would drop each g_idx.

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        _refuse_experts(layer, prefix)
        method = super().get_quant_method(layer, prefix)
        return ActOrderLinearMethod(method, prefix, "g_idx") if isinstance(method, AutoGPTQLinearMethod) else method


class ActOrderCompressedTensorsConfig(CompressedTensorsConfig):
    """compressed-tensors with `actorder: group`. Other such checkpoints get vLLM's own class."""

    @classmethod
    def from_config(cls, config: Json) -> Any:
        if not has_act_order(config):
            return CompressedTensorsConfig.from_config(config)
        config = deepcopy(config)
        schemes = act_order_schemes(config)
        for scheme in schemes:
            scheme["weights"]["actorder"] = None
        parsed = super().from_config(config)
        for scheme in schemes:
            for target in scheme["targets"]:
                parsed.target_scheme_map[target]["act_order"] = True
        return parsed

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        _refuse_experts(layer, prefix)
        method = super().get_quant_method(layer, prefix)
        if isinstance(method, CompressedTensorsLinearMethod) and "act_order" in self.get_scheme_dict(layer, prefix):
            return ActOrderLinearMethod(method, prefix, "weight_g_idx")
        return method


# A worker that is spawned imports this module when it unpickles one of these.
register_quantization_config("auto_gptq")(ActOrderGPTQConfig)
register_quantization_config("compressed-tensors")(ActOrderCompressedTensorsConfig)
