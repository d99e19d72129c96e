"""The tests' checkpoints are what each format's own library writes or reads."""

import pytest
import torch
from safetensors.torch import load_file

from tests.support import checkpoints

LAYER = "model.layers.1.mlp.down_proj"


def saved(folder):
    tensors = {name: value for path in folder.glob("*.safetensors") for name, value in load_file(path).items()}
    return {name.rpartition(".")[2]: value for name, value in tensors.items() if name.startswith(LAYER)}


def test_autoawq_reads_the_same_weights(tmp_path):
    dequantise = checkpoints.library_file("awq", "utils/packing_utils.py")["dequantize_gemm"]
    layer, parts = checkpoints.write_awq(tmp_path, checkpoints.load_tiny()).get_submodule(LAYER), saved(tmp_path)
    theirs = dequantise(parts["qweight"], parts["qzeros"], parts["scales"].float(), 4, checkpoints.GROUP)
    assert torch.equal(theirs.T, layer.weight)


@pytest.mark.parametrize(("act_order", "bits"), [(False, 4), (True, 4), (True, 8)])
def test_autogptq_packs_the_same_tensors(tmp_path, act_order, bits):
    quant_linear = checkpoints.library_file("auto_gptq", "nn_modules/qlinear/qlinear_cuda.py")["QuantLinear"]
    layer = checkpoints.write_gptq(tmp_path, checkpoints.load_tiny(), act_order, bits=bits).get_submodule(LAYER)
    ours = saved(tmp_path)
    writer = quant_linear(bits, checkpoints.GROUP, layer.in_features, layer.out_features, bias=True)
    scales = ours["scales"].T.float()
    writer.pack(layer, scales, torch.full_like(scales, 2 ** (bits - 1)), ours["g_idx"] if act_order else None)
    torch.testing.assert_close(ours, dict(writer.state_dict()), rtol=0, atol=0, check_dtype=False)
    assert bool((ours["g_idx"].diff() < 0).any()) == act_order
