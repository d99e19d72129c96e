"""The context that `init` states is the one that vLLM derives from our arguments, and is the model's long one."""

import json
from copy import deepcopy

import pytest

from engine.weights.context import model_context

pytestmark = pytest.mark.each_vllm
SHAPE = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 4, "hidden_size": 256}


def family(name, length, **config):
    named = {"architectures": [f"{name}ForCausalLM"], "model_type": name.lower()}
    return named | SHAPE | {"max_position_embeddings": length} | config


def phi(kind, **rope):
    rope |= {"type": kind, "short_factor": [1.0] * 32, "long_factor": [2.0] * 32}
    return family("Phi3", 131072, original_max_position_embeddings=4096, rope_scaling=rope)


def yarn(factor, original):
    return {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original}


LLAMA3 = yarn(8.0, 8192) | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
BY_LAYER = {"full_attention": {"rope_type": "linear", "factor": 8.0}, "sliding_attention": {"rope_type": "default"}}
LLAVA = {"architectures": ["LlavaForConditionalGeneration"], "model_type": "llava"}
QWEN_YARN = family("Qwen2", 32768, rope_scaling=yarn(4.0, 32768))
ADD_YARN = {"rope_parameters": yarn(4.0, 32768) | {"rope_theta": 1e6}}


@pytest.fixture
def vllms_length(tmp_path, monkeypatch):
    """vLLM's own config for a folder. Only the model's class is not looked up, as that takes a process each time."""
    from vllm.config import ModelConfig
    from vllm.model_executor.models.registry import ModelRegistry

    class Derived(Exception):
        pass

    derive = ModelConfig.get_and_verify_max_len

    def stop_after(config, length):
        raise Derived(derive(config, length))

    monkeypatch.setattr(ModelConfig, "get_and_verify_max_len", stop_after)
    monkeypatch.setattr(type(ModelRegistry), "inspect_model_cls", lambda _, names, __: (Generative(), names[0]))

    def length(config, **arguments):
        (tmp_path / "config.json").write_text(json.dumps(config))
        with pytest.raises(Derived) as derived:
            ModelConfig(str(tmp_path), dtype="float32", **deepcopy(arguments))
        return derived.value.args[0]

    return length


class Generative:
    def __getattr__(self, name):
        return name == "is_text_generation_model"


@pytest.mark.parametrize(
    ("config", "arguments", "tokens"),
    [
        (phi("longrope"), {}, 131072),
        (phi("su", original_max_position_embeddings=4096), {}, 131072),
        (QWEN_YARN, {}, 131072),
        (LLAVA | {"text_config": QWEN_YARN}, {}, 131072),
        (family("Qwen3", 40960), {"hf_overrides": ADD_YARN}, 131072),
        (family("Qwen3", 40960, rope_scaling=None), {"hf_overrides": ADD_YARN}, 131072),
        (family("Llama", 32768, rope_scaling={"type": "linear", "factor": 2.0}), {"hf_overrides": ADD_YARN}, 131072),
        (QWEN_YARN, {"hf_overrides": {"max_position_embeddings": 50000}}, 50000),
        (family("Qwen2", 131072, rope_scaling=yarn(4.0, 32768)), {}, 131072),
        (family("Qwen2", 131072, rope_scaling=yarn(40.0, 4096)), {}, 131072),
        (family("Llama", 131072, rope_scaling=LLAMA3), {}, 131072),
        (family("Llama", 4096, rope_scaling={"type": "linear", "factor": 4.0}), {}, 16384),
        (family("Llama", 4096, rope_scaling={"type": "dynamic", "factor": 2.0}), {}, 8192),
        (family("Gemma3", 131072, model_type="gemma3_text", rope_parameters=BY_LAYER), {}, 131072),
        (family("Cohere", 8192, model_max_length=131072), {}, 131072),
        (family("Llama", 32768, seq_length=8192), {}, 8192),
        (family("Mistral", 32768, sliding_window=4096), {}, 32768),
        (family("Mistral", 32768, sliding_window=4096), {"disable_sliding_window": True}, 4096),
        ({"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2", "n_positions": 512}, {}, 512),
    ],
)
def test_vllm_derives_the_context_that_we_state(vllms_length, config, arguments, tokens):
    context = model_context(config, arguments)
    assert context.tokens == tokens
    given = arguments | {"max_model_len": context.max_model_len, "hf_overrides": context.hf_overrides}
    assert vllms_length(config, **given) == tokens


@pytest.mark.parametrize(("config", "short"), [(phi("longrope"), 4096), (QWEN_YARN, 32768)])
def test_vllm_alone_still_takes_the_short_context(vllms_length, config, short):
    """When this fails, `Context` no longer needs `max_model_len` and `hf_overrides`."""
    assert vllms_length(config, max_model_len=-1) == short


def test_other_models_leave_the_length_to_vllm():
    overrides = {"rms_norm_eps": 1e-6}
    assert model_context(family("Llama", 4096), {"hf_overrides": overrides}) == (4096, -1, overrides)
    assert model_context({}, {}) == (0, -1, {})
