from dataclasses import replace
from pathlib import Path

import pytest

from engine import Settings
from engine.backend.vllm.arguments import engine_arguments
from engine.backend.vllm.environment import environment
from engine.backend.vllm.hardware import Hardware
from engine.backend.vllm.speculation import choose_speculation
from engine.weights.fetch import Prepared
from engine.weights.formats import Checkpoint

pytestmark = pytest.mark.each_vllm
MISTRAL = {"num_attention_heads": 32, "num_key_value_heads": 8, "hidden_size": 4096, "intermediate_size": 14336}
AWQ = Checkpoint(Path("/m"), [Path("/m/model.safetensors")], MISTRAL, "awq", {"group_size": 128})


def on_gpus(count, capability=(9, 0), **settings):
    return engine_arguments(Settings(**settings), AWQ, Hardware("gpu", count, capability), False)


@pytest.mark.parametrize(("gpus", "used"), [(1, 1), (2, 2), (3, 2), (8, 8)])
def test_tensor_parallelism_takes_the_gpus_that_divide_the_model(gpus, used):
    assert on_gpus(gpus)["tensor_parallel_size"] == used


def test_tensor_parallelism_must_divide_the_draft_model_too():
    draft = replace(AWQ, config=MISTRAL | {"num_attention_heads": 2, "num_key_value_heads": 2})
    prepared = Prepared(**vars(AWQ), tokenizer=AWQ.folder, draft=draft)
    assert engine_arguments(Settings(), prepared, Hardware("gpu", 8, (9, 0)), False)["tensor_parallel_size"] == 2


def test_gpu_arguments_are_vllms_and_leave_its_fast_paths_on():
    from vllm.config.quantization import _ONLINE_SHORTHANDS
    from vllm.engine.arg_utils import AsyncEngineArgs

    arguments = on_gpus(1)
    assert arguments.keys() <= AsyncEngineArgs.__dataclass_fields__.keys()
    assert arguments["enable_prefix_caching"] and not arguments.keys() & {"enforce_eager", "quantization"}
    methods = [on_gpus(1, card, quantization="8bit")["quantization"] for card in ((8, 0), (8, 9))]
    assert methods == ["fp8_per_tensor", "fp8_per_channel"] and set(methods) <= _ONLINE_SHORTHANDS.keys()


def test_engine_args_override_our_choices():
    arguments = on_gpus(4, dtype="half", engine_args={"dtype": "bfloat16", "data_parallel_size": 4})
    assert arguments["dtype"] == "bfloat16" and "tensor_parallel_size" not in arguments


def test_engine_args_reach_the_download_too():
    settings = Settings(revision="v1", cache_dir="/a", engine_args={"revision": "v2", "download_dir": "/b"})
    assert (settings.model_revision, settings.hub_cache) == ("v2", Path("/b"))


def test_float16_is_not_forced_on_a_family_that_vllm_refuses_in_it():
    from vllm.config.model import _FLOAT16_NOT_SUPPORTED_MODELS

    assert on_gpus(1)["dtype"] == "float16"
    for family in _FLOAT16_NOT_SUPPORTED_MODELS:
        checkpoint = replace(AWQ, config=MISTRAL | {"model_type": family})
        assert "dtype" not in engine_arguments(Settings(), checkpoint, Hardware("gpu", 1), False)


@pytest.mark.parametrize("kind", ["awq", "gptq"])
@pytest.mark.parametrize(
    ("saved", "capability", "dtype"),
    [
        ({"torch_dtype": "bfloat16"}, (8, 0), None),
        ({"text_config": MISTRAL | {"dtype": "bfloat16"}}, (9, 0), None),
        ({"dtype": "bfloat16"}, (7, 5), "float16"),
        ({"dtype": "float16"}, (9, 0), "float16"),
        ({"dtype": "float32"}, (9, 0), "float16"),
    ],
)
def test_a_quantised_model_keeps_bfloat16_where_the_card_has_it(kind, saved, capability, dtype):
    checkpoint = replace(AWQ, format=kind, config=MISTRAL | saved)
    assert engine_arguments(Settings(), checkpoint, Hardware("gpu", 1, capability), False).get("dtype") == dtype


@pytest.mark.parametrize("concurrency", [1, 4, 64, 300])
def test_graphs_reach_the_largest_batch_and_no_further(concurrency):
    arguments = on_gpus(1, max_concurrency=concurrency)
    sizes = arguments["cudagraph_capture_sizes"]
    assert sizes == sorted(set(sizes)) and (sizes[0], sizes[-1]) == (1, arguments["max_num_seqs"])


@pytest.mark.parametrize(
    "own",
    [
        {"max_cudagraph_capture_size": 8},
        {"compilation_config": {"cudagraph_capture_sizes": [1]}},
        {"speculative_config": {"method": "ngram"}},
    ],
)
def test_graph_sizes_give_way_to_engine_args(own):
    assert "cudagraph_capture_sizes" not in on_gpus(1, engine_args=own)


def test_caches_go_on_runpods_volume_and_nothing_phones_home(monkeypatch, tmp_path):
    monkeypatch.setattr("engine.settings.RUNPOD_VOLUME", tmp_path)
    variables = environment(Settings(), "gpu")
    assert Settings().hub_cache == tmp_path / "huggingface-cache/hub"
    assert all(Path(variables[name]).is_relative_to(tmp_path) for name in ("VLLM_CACHE_ROOT", "TRITON_CACHE_DIR"))
    assert variables["VLLM_NO_USAGE_STATS"] == "1"


@pytest.mark.parametrize(
    ("device", "settings", "config", "expected"),
    [
        ("cpu", {}, {}, "auto"),
        ("gpu", {}, {}, "off"),
        ("gpu", {"speculation": " Auto"}, {}, "auto"),
        ("gpu", {"speculation": "ngram"}, {}, "ngram"),
        ("cpu", {"speculation": "off"}, {}, "off"),
        ("cpu", {"engine_args": {"pipeline_parallel_size": 2}}, {}, "off"),
        ("cpu", {"speculation": "auto", "engine_args": {"speculative_config": {"method": "mtp"}}}, {}, "engine_args"),
        ("cpu", {}, {"layer_types": ["linear_attention", "full_attention"]}, "off"),
        ("cpu", {}, {"mamba_d_state": 16}, "off"),
        ("cpu", {}, {"layer_types": ["sliding_attention", "full_attention"]}, "auto"),
    ],
)
def test_speculation_is_on_by_default_only_where_it_has_been_timed(monkeypatch, device, settings, config, expected):
    monkeypatch.delenv("SPOUT_SPECULATION", raising=False)
    prepared = Prepared(**vars(replace(AWQ, files=[], config=MISTRAL | config)), tokenizer=AWQ.folder)
    assert choose_speculation(Settings(**settings), prepared, device) == expected
    arguments = engine_arguments(Settings(**settings), prepared, Hardware(device, 1, (9, 0)), False)
    assert ("speculative_config" in arguments) == (expected != "off")


@pytest.mark.parametrize("device", ["cpu", "gpu"])
@pytest.mark.parametrize("speculation", ["auto", "ngram"])
@pytest.mark.parametrize("requests", [1, 64, 256, 800])
def test_drafts_are_as_long_as_vllm_allows_beside_adapters(device, speculation, requests):
    prepared = Prepared(**vars(replace(AWQ, files=[])), tokenizer=AWQ.folder, max_loras=1)
    settings = Settings(speculation=speculation, max_concurrency=requests)
    arguments = engine_arguments(settings, prepared, Hardware(device, 1, (9, 0)), False)
    length, step = (
        arguments["speculative_config"]["num_speculative_tokens"],
        arguments.get("max_num_batched_tokens", 2048),
    )
    assert length >= 1 and arguments["max_num_seqs"] * (length + 1) <= step
    assert length in (3, 15) or arguments["max_num_seqs"] * (length + 2) > step
