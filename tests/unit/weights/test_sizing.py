"""The estimates in the table of `spout init`."""

from pathlib import Path

import pytest

from engine import Settings
from engine.frontends.init.advice import advise
from engine.frontends.init.deployment import Deployment
from engine.weights.formats import Checkpoint
from engine.weights.kv_cache import KvCache, layer_types
from engine.weights.preview import Preview
from engine.weights.shape import text_config
from engine.weights.sizing import GIB, Footprint
from tests.support.repositories import LLAMA_8B, LLAMA_8B_BYTES

pytestmark = pytest.mark.each_vllm
LAYER_BYTES = 4096  # Of one token in one of its layers.
L4, L4_ROOM = "L4 or A10G", (22 - 1 - 2) * GIB - LLAMA_8B_BYTES


def footprint(changes=(), kind="plain", size=LLAMA_8B_BYTES, **settings):
    config = LLAMA_8B | dict(changes)
    return Footprint(Checkpoint(Path(), [], config, kind, {}), config, size, Settings(**settings))


def source(changes=(), size=LLAMA_8B_BYTES, **quantization):
    checkpoint = Checkpoint(
        Path(), [], LLAMA_8B | dict(changes), quantization.get("quant_method", "plain"), quantization
    )
    return Preview("acme/model", checkpoint, weight_bytes=size)


def advice(model, *others, **settings):
    return advise(Deployment(Settings(**settings), {}, model, [model, *others], "", {}))


@pytest.mark.parametrize(
    ("config", "settings", "bytes_a_token"),
    [
        ({}, {}, 128 * 1024),
        ({}, {"engine_args": {"kv_cache_dtype": "fp8"}}, 64 * 1024),
        ({"num_key_value_heads": None}, {}, 512 * 1024),
        ({"kv_lora_rank": 512, "qk_rope_head_dim": 64}, {}, 32 * 576 * 2),
        ({"layer_types": ["linear_attention"] * 16 + ["full_attention"] * 16}, {}, 64 * 1024),
        ({"sliding_window": 4096, "use_sliding_window": False}, {}, 128 * 1024),
    ],
)
def test_the_cache_gets_what_the_weights_leave(config, settings, bytes_a_token):
    fit, tokens = footprint(config, **settings).fit(L4), L4_ROOM / bytes_a_token
    assert (fit.gpus, fit.context, fit.cache_tokens) == pytest.approx((1, tokens, tokens), rel=0.001)


def test_the_cache_keeps_to_a_budget():
    share = footprint(engine_args={"gpu_memory_utilization": 0.9}).fit(L4)
    assert share.context == ((22 * 0.9 - 2) * GIB - LLAMA_8B_BYTES) // (32 * LAYER_BYTES)
    assert footprint(engine_args={"gpu_memory_utilization": 0.99}).fit(L4) == footprint().fit(L4)
    assert footprint(engine_args={"kv_cache_memory_bytes": GIB}).fit(L4).context == 8192
    assert footprint(engine_args={"kv_cache_memory_bytes": 30 * GIB}).fit(L4) is None


def test_a_window_counts_with_the_steps_in_flight():
    windowed = {"sliding_window": 4096}
    fit = footprint(windowed).fit(L4)
    assert (fit.context, fit.cache_tokens) == (131072, 131072 * L4_ROOM // ((4096 + 2 * 2048) * 32 * LAYER_BYTES))
    assert footprint(windowed, engine_args={"max_num_batched_tokens": 32768}).fit(L4) == footprint().fit(L4)
    assert footprint(windowed, engine_args={"disable_sliding_window": True}).fit(L4).context == 4096


def test_layers_of_two_kinds_are_padded_to_whole_groups():
    """Gemma 3 27B has 10 full layers, and 52 with a window that count as 60."""
    config = LLAMA_8B | {"num_hidden_layers": 62, "sliding_window": 1024, "sliding_window_pattern": 6}
    assert KvCache(config, {}, 2).request_bytes(50_000, 1, 100) == (10 * 50_000 + 60 * 1124) * LAYER_BYTES
    unified = KvCache(config, {"disable_hybrid_kv_cache_manager": True}, 2)
    assert unified.request_bytes(50_000, 1, 100) == 62 * 50_000 * LAYER_BYTES


@pytest.mark.parametrize(
    ("family", "config"),
    [
        *((family, {}) for family in ("mistral", "phi3", "starcoder2", "gemma2", "gemma3_text", "cohere2")),
        *((family, {}) for family in ("gpt_oss", "olmo3", "exaone4")),
        ("mistral", {"sliding_window": None}),
        ("gemma3_text", {"sliding_window_pattern": 3}),
        ("qwen2", {"max_window_layers": 8}),
        ("qwen2", {"max_window_layers": 8, "use_sliding_window": False}),
        ("qwen2", {"max_window_layers": 8, "use_sliding_window": True}),
        ("llama4_text", {"sliding_window": None, "attention_chunk_size": 8192, "no_rope_layers": []}),
    ],
)
def test_layers_have_the_windows_that_transformers_gives_them(family, config):
    from transformers import AutoConfig

    config = {"model_type": family, "num_hidden_layers": 12, "sliding_window": 512} | config
    real = AutoConfig.for_model(**config)
    # Where there is no list, vLLM gives the window to every layer.
    uniform = ["sliding_attention" if real.sliding_window else "full_attention"] * 12
    assert layer_types(config) == (getattr(real, "layer_types", None) or uniform)


def test_weights_are_sized_as_they_are_loaded():
    assert footprint({"torch_dtype": "float32"}, size=2 * LLAMA_8B_BYTES).weight_bytes == LLAMA_8B_BYTES
    assert footprint(dtype="float32").weight_bytes == 2 * LLAMA_8B_BYTES
    assert footprint(kind="awq", size=5 * GIB).weight_bytes == 5 * GIB
    assert footprint(kind="exl2", size=5 * GIB).weight_bytes == pytest.approx(LLAMA_8B_BYTES, rel=0.001)
    assert footprint(quantization="8bit").weight_bytes == pytest.approx(9.08e9, rel=0.001)


def test_several_gpus_only_where_the_heads_split():
    assert footprint().fit("T4").gpus == 2
    assert footprint({"num_attention_heads": 9, "num_key_value_heads": 3}).fit("T4") is None
    assert footprint(dtype="bfloat16").fit("T4") is None
    assert footprint(max_model_len=131072).fit(L4)._replace(cache_tokens=0) == (L4, 2, 131072, 0)


def test_the_table_has_only_sizes_that_the_groups_allow():
    narrow = {"intermediate_size": 11008}
    assert advice(source(narrow, 30 * GIB, quant_method="awq", group_size=32)).rows[1][0] == "4 x T4"
    model = source(narrow, 30 * GIB, quant_method="awq", group_size=128)
    assert advice(model).rows[1] == ("T4", "no fit", "")
    (warning,) = advice(model, engine_args={"tensor_parallel_size": 4}).warnings
    assert "may refuse a tensor_parallel_size of 4" in warning


def test_the_table_counts_a_draft_model():
    draft = source({"num_hidden_layers": 8, "num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64}, GIB)
    with_draft = advice(source(), Preview("acme/adapter"), draft)
    assert advice(source()).rows[1][0] == "2 x T4" and with_draft.rows[1] == ("T4", "no fit", "")
    assert with_draft.rows[2][1] == f"{(L4_ROOM - GIB) // (32 * LAYER_BYTES + 8 * 2 * 3 * 64 * 2):,}"
    assert "16.0 GiB" in with_draft.summary


def test_the_table_has_the_long_context():
    rope = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    found = advice(source({"max_position_embeddings": 32768, "rope_scaling": rope}))
    assert "131,072 tokens" in found.summary and found.rows[-1][:2] == ("1 x H200", "131,072")


def test_a_config_that_leaves_out_its_shape():
    assert text_config({"model_type": "gpt2", "n_layer": 3})["num_hidden_layers"] == 3
    assert text_config({"model_type": "llava", "text_config": {"model_type": "llama"}})["hidden_size"] == 4096
    assert text_config({"model_type": "unheard-of"}) is None
