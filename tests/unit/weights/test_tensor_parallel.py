"""The tensor-parallel sizes that a checkpoint takes."""

from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given

from engine.weights.formats import Checkpoint
from tests.support.mutation import mutated

pytestmark = pytest.mark.each_vllm
DENSE = {"num_attention_heads": 32, "num_key_value_heads": 8, "hidden_size": 4096, "intermediate_size": 14336}
NARROW = DENSE | {"intermediate_size": 11008}  # 86 groups of 128.
EXPERTS = DENSE | {"num_experts": 128, "moe_intermediate_size": 768}
AWQ = {"quant_method": "awq", "group_size": 128}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def compressed(*weights, activations=None):
    schemes = [{"targets": ["Linear"], "weights": one, "input_activations": activations} for one in weights]
    return {"quant_method": "compressed-tensors", "config_groups": dict(zip("ab", schemes, strict=False))}


def sizes(config, quantization):
    checkpoint = Checkpoint(Path("/m"), [], config, quantization.get("quant_method", "plain"), quantization)
    return [parts for parts in range(1, 9) if checkpoint.splits_into(parts)]


@pytest.mark.parametrize(
    ("config", "quantization", "expected"),
    [
        (NARROW, {}, [1, 2, 4, 8]),
        (DENSE, AWQ, [1, 2, 4, 8]),
        (NARROW, AWQ, [1, 2]),
        (NARROW, {"quant_method": "gptq", "group_size": -1}, [1, 2, 4, 8]),
        (NARROW, {"quant_method": "gptq", "group_size": 32, "dynamic": {"+:.*mlp": {"group_size": 64}}}, [1, 2, 4]),
        (NARROW, compressed({"group_size": 32}, {"group_size": 128}), [1, 2]),
        (NARROW, compressed({"strategy": "channel", "group_size": None}), [1, 2, 4, 8]),
        (NARROW, compressed({"strategy": "channel"}, activations={"group_size": 128}), [1, 2]),
        (NARROW, compressed({"block_structure": [128, 128]}), [1, 2]),
        (NARROW, compressed({"block_structure": "128x128"}), [1, 2]),
        (NARROW, FP8, [1, 2]),
        (NARROW, {"quant_method": "fp8"}, [1, 2, 4, 8]),
        ({"text_config": NARROW}, AWQ, [1, 2]),
        ({"llm_config": NARROW}, AWQ, [1, 2]),
        (DENSE | {"intermediate_size": [14336, 11008]}, AWQ, [1, 2]),
        # The attention's width is that of its heads, whatever the hidden size.
        (DENSE | {"hidden_size": 5376, "head_dim": 128}, AWQ, [1, 2, 4, 8]),
        (DENSE | {"head_dim": 80}, AWQ, [1, 2, 4]),
        # One KV head of 64 is half a block.
        (DENSE | {"head_dim": 64}, FP8, [1, 2, 4]),
        # Only AWQ's, GPTQ's and FP8's experts can have their groups made smaller, and only down to 32.
        (EXPERTS, compressed({"group_size": 128}), [1, 2]),
        (EXPERTS, compressed({"block_structure": [128, 128]}), [1, 2]),
        (EXPERTS, AWQ, [1, 2, 4, 8]),
        (EXPERTS, FP8, [1, 2, 4, 8]),
        (EXPERTS | {"moe_intermediate_size": 1408}, AWQ, [1, 2, 4]),
        (EXPERTS | {"n_shared_experts": 2}, FP8, [1, 2, 4]),
        (EXPERTS | {"shared_expert_intermediate_size": 512}, AWQ, [1, 2, 4]),
        (EXPERTS | {"moe_intermediate_size": 1412}, {}, [1, 2, 4]),
        (EXPERTS | {"num_experts": 4}, {}, [1, 2, 4]),
        (DENSE | {"linear_num_key_heads": 4}, {}, [1, 2, 4]),
        (DENSE | {"num_key_value_heads": 2}, {}, [1, 2, 4, 8]),
        # SmolLM2-135M's heads, with its own vocabulary and with one that doesn't divide by 3.
        ({"num_attention_heads": 9, "num_key_value_heads": 3, "hidden_size": 576, "vocab_size": 49152}, {}, [1, 3]),
        ({"num_attention_heads": 9, "num_key_value_heads": 3, "hidden_size": 576, "vocab_size": 32000}, {}, [1]),
        ({"model_type": "gpt2", "n_head": 12}, {}, [1, 2, 3, 4, 6]),
        (DENSE | {"num_key_value_heads": [8, 3]}, {}, [1]),
        ({}, {}, [1]),
    ],
)
def test_sizes(config, quantization, expected):
    assert sizes(config, quantization) == expected


@pytest.mark.parametrize("width", [8960, 11008, 14336, 18944, 29568])
@pytest.mark.parametrize("parts", [2, 4, 8])
def test_an_mlp_splits_exactly_when_vllms_own_checks_pass(width, parts, monkeypatch):
    from vllm.model_executor.layers.quantization.utils.fp8_utils import validate_fp8_block_shape
    from vllm.model_executor.layers.quantization.utils.marlin_utils import check_marlin_supports_layer

    config = DENSE | {"intermediate_size": width}
    down = SimpleNamespace(input_size=width, input_size_per_partition=width // parts, output_size=4096, tp_size=parts)
    assert (parts in sizes(config, AWQ)) == check_marlin_supports_layer(down, 128, allow_tile_padding=True)
    monkeypatch.setattr("vllm.distributed.get_tensor_model_parallel_world_size", lambda: parts)
    arguments = (down, width, 4096, width // parts, [4096], [128, 128])
    if parts in sizes(config, FP8):
        validate_fp8_block_shape(*arguments)
    else:
        with pytest.raises(ValueError, match="not divisible"):
            validate_fp8_block_shape(*arguments)


@given(mutated([EXPERTS, FP8], [DENSE, compressed({"group_size": 128, "block_structure": "128x128"})]))
def test_fuzz_any_config_takes_one_gpu(files):
    if isinstance(files, list) and len(files) == 2 and all(isinstance(part, dict) for part in files):
        assert sizes(*files)[0] == 1
