"""Act-order in vLLM's own layers and weight loader, without an engine."""

import json
import pickle
from importlib import import_module

import pytest
import torch
from safetensors.torch import load_file

from engine.weights.formats import read_quantization
from tests.support import checkpoints
from tests.weights.agreement import cpu_only

pytestmark = [pytest.mark.each_vllm, cpu_only("it would start CUDA in the process from which other tests fork")]
MLP = "model.layers.0.mlp"
WIDTH, INNER = checkpoints.TINY["hidden_size"], checkpoints.TINY["intermediate_size"]


@pytest.fixture(scope="module", autouse=True)
def act_order(cpu_worker):
    return import_module("engine.backend.vllm.patches.act_order")


@pytest.fixture(autouse=True)
def as_rank(monkeypatch):
    """Makes the layers that are built next those of one rank in tensor parallelism."""
    from vllm.config import VllmConfig, set_current_vllm_config

    def become(rank, size):
        for module in ("vllm.model_executor.parameter", "vllm.model_executor.layers.linear"):
            monkeypatch.setattr(f"{module}.get_tensor_model_parallel_rank", lambda: rank)
            monkeypatch.setattr(f"{module}.get_tensor_model_parallel_world_size", lambda: size)

    become(0, 1)
    # This config has no model, and without a config the kernel takes the form that torch.compile can trace.
    monkeypatch.setattr("engine.backend.vllm.cpu.kernels.get_current_vllm_config_or_none", lambda: None)
    with set_current_vllm_config(VllmConfig()):
        yield become


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """A checkpoint's settings, the tensors of one MLP, and that MLP dequantised."""

    def write(kind, **options):
        folder = tmp_path_factory.mktemp(kind)
        model = getattr(checkpoints, f"write_{kind}")(folder, checkpoints.load_tiny(), **options)
        tensors = {name: value for path in folder.glob("*.safetensors") for name, value in load_file(path).items()}
        own = {name.removeprefix(f"{MLP}."): value for name, value in tensors.items() if name.startswith(MLP)}
        return read_quantization(folder)[0], own, model.get_submodule(MLP)

    return {
        "gptq": write("gptq", act_order=True),
        "compressed-tensors": write("compressed_tensors", act_order=True),
        "static groups": write("gptq"),
    }


def parse(settings):
    from vllm.model_executor.layers.quantization import get_quantization_config

    name = settings["quant_method"].replace("gptq", "auto_gptq")
    return get_quantization_config(name).from_config(settings)


def load(settings, tensors):
    from vllm.model_executor.models.llama import LlamaMLP, LlamaModel
    from vllm.model_executor.models.utils import AutoWeightsLoader

    model = torch.nn.Module()
    model.quant_config = pickle.loads(pickle.dumps(parse(settings)))  # As a spawned worker gets it.
    model.mlp = LlamaMLP(WIDTH, INNER, "silu", model.quant_config, prefix="mlp", reduce_results=False)
    weights = ((f"mlp.{name}", value.clone()) for name, value in tensors.items())
    AutoWeightsLoader(model).load_weights(weights, mapper=LlamaModel.hf_to_vllm_mapper)
    return model.mlp


def finish(mlp):
    for layer in (mlp.gate_up_proj, mlp.down_proj):
        layer.quant_method.process_weights_after_loading(layer)
    return mlp


def assert_same(mlp, reference):
    x = torch.randn(5, WIDTH)
    torch.testing.assert_close(mlp(x), reference(x), atol=1e-4, rtol=0)


@pytest.mark.parametrize("bits", [4, 8])
def test_packed_rows_are_reordered(act_order, bits):
    def pack(values):
        return (values.unflatten(0, (-1, 32 // bits)) << torch.arange(0, 32, bits)[:, None]).sum(1).int()

    values, order = torch.randint(2**bits, (64, 5)), torch.randperm(64)
    for rows in (order, order[32:]):
        assert torch.equal(act_order.reorder_rows(pack(values), rows, bits), pack(values[rows]))


@pytest.mark.parametrize("kind", ["gptq", "compressed-tensors"])
def test_layers_equal_the_dequantised_ones(written, kind):
    settings, tensors, reference = written[kind]
    before = json.dumps(settings)
    assert_same(finish(load(settings, tensors)), reference)
    assert json.dumps(settings) == before  # vLLM parses them more than once.


def test_act_order_that_only_a_dynamic_rule_asks_for(written):
    settings, tensors, reference = written["gptq"]
    assert_same(
        finish(load(settings | {"desc_act": False, "dynamic": {"mlp": {"desc_act": True}}}, tensors)), reference
    )


def test_static_groups_cost_no_gather(written):
    settings, tensors, reference = written["static groups"]
    mlp = finish(load(settings | {"desc_act": True, "static_groups": True}, tensors))
    assert mlp.gate_up_proj.input_order is None and mlp.down_proj.input_order is None
    assert_same(mlp, reference)


def test_other_checkpoints_keep_vllms_own_code(written):
    gptq, compressed = written["gptq"][0], json.dumps(written["compressed-tensors"][0])
    by_weight = json.loads(compressed.replace('"actorder": "group"', '"actorder": "weight"'))
    for settings in (gptq | {"desc_act": False}, gptq | {"group_size": -1}, by_weight):
        assert type(parse(settings)).__module__.startswith("vllm.")


def test_a_layer_compiles_to_one_graph(written):
    settings, tensors, reference = written["gptq"]
    layer = finish(load(settings, tensors)).down_proj
    compiled = torch.compile(lambda x: layer.quant_method.apply(layer, x), fullgraph=True, backend="aot_eager")
    x = torch.randn(5, INNER)
    torch.testing.assert_close(compiled(x), reference.down_proj(x), atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["gptq", "compressed-tensors"])
def test_the_shares_of_two_ranks_add_up(act_order, written, as_rank, monkeypatch, kind):
    settings, tensors, reference = written[kind]
    layers = []
    for rank in range(2):
        as_rank(rank, 2)
        layers.append(load(settings, tensors).down_proj)
    weights = [getattr(layer, layer.quant_method.kernel.w_q_name) for layer in layers]
    words = torch.cat([weight.data.movedim(weight.input_dim, 0) for weight in weights])
    x = torch.randn(5, INNER)
    gathered = {0: words.view(torch.float32), -1: x}
    monkeypatch.setattr(act_order, "tensor_model_parallel_all_gather", lambda _, dim=-1: gathered[dim])
    for layer in layers:
        layer.quant_method.process_weights_after_loading(layer)
    total = sum(layer(share)[0] for layer, share in zip(layers, x.chunk(2, -1), strict=True))
    torch.testing.assert_close(total, reference.down_proj(x), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("up_proj", lambda g_idx: g_idx.flip(0), "mlp.gate_up_proj.g_idx differs between the matrices"),
        ("down_proj", lambda g_idx: g_idx // 2, "mlp.down_proj.g_idx doesn't put 64 inputs in each group"),
        ("down_proj", lambda g_idx: g_idx[:8], r"has the shape \[8\], and the layer has 1024 inputs"),
        ("down_proj", lambda g_idx: None, "mlp.down_proj.g_idx is missing"),
    ],
)
def test_a_g_idx_that_would_give_wrong_answers_is_refused(written, name, change, message):
    settings, tensors, _ = written["gptq"]
    changed = tensors | {f"{name}.g_idx": change(tensors[f"{name}.g_idx"])}
    with pytest.raises(ValueError, match=message):
        finish(load(settings, {name: value for name, value in changed.items() if value is not None}))


def test_experts_are_refused(written):
    from vllm.model_executor.layers.fused_moe import RoutedExperts

    with pytest.raises(ValueError, match="mlp.experts is a mixture of experts"):
        parse(written["gptq"][0]).get_quant_method(object.__new__(RoutedExperts), "mlp.experts")


def test_lora_finds_the_device_of_a_packed_layer(written):
    from vllm.lora.layers.utils import _get_lora_device

    assert _get_lora_device(finish(load(*written["gptq"][:2])).down_proj).type == "cpu"
