"""The CPU's kernel and shortcuts on other architectures than Llama's: tiny, with random weights."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from engine import Engine
from engine.settings import installed_device
from tests.support.models import logprob_error, mistral_tokenizer
from tests.support.processes import Server

pytestmark = [pytest.mark.small_model, pytest.mark.skipif(installed_device() != "cpu", reason="tests the CPU's paths")]
TINY = {
    **{"vocab_size": 32000, "hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2},
    **{"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 256},
    **{"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0},
}
FAMILIES = {
    "qwen2": {"num_key_value_heads": 1},  # Biases.
    "qwen3": {"head_dim": 64},  # Norms on each head.
    "mistral": {"sliding_window": 24},
    "gemma2": {"head_dim": 64, "sliding_window": 24},  # Two kinds of attention, capped.
    "phi3": {"partial_rotary_factor": 0.5},
    "gpt2": {},
}


def write_tiny(family, folder, **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **TINY | FAMILIES[family] | changes)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
    for weight in model.parameters():
        weight += 0.1 * torch.randn_like(weight)
    model.half().save_pretrained(folder)
    mistral_tokenizer().save_pretrained(folder)
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


@pytest.mark.slow
@pytest.mark.each_vllm
@pytest.mark.parametrize("family", FAMILIES)
def test_each_step_agrees_with_transformers(family, tmp_path):
    ids = list(range(500, 540))
    expected = write_tiny(family, tmp_path)(torch.tensor([ids])).logits[0].log_softmax(-1).detach()
    with Engine(model=tmp_path, dtype="float32") as engine:
        for end in range(28, len(ids) + 1):
            assert logprob_error(engine, ids[:end], expected[end - 1]) < 0.002


@pytest.mark.slow
@pytest.mark.each_vllm
def test_longrope_gets_as_much_of_its_long_context_as_fits(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [2.0] * 16, "rope_theta": 1e4}
    lengths = {"original_max_position_embeddings": 64, "max_position_embeddings": 2**20}
    model = write_tiny("phi3", tmp_path, rope_parameters=rope | {"original_max_position_embeddings": 64}, **lengths)
    ids = list(range(500, 600))
    with Engine(model=tmp_path, dtype="float32", engine_args={"kv_cache_memory_bytes": 2**22}) as engine:
        assert 1024 < engine.info.context <= 2048
        assert logprob_error(engine, ids, model(torch.tensor([ids])).logits[0, -1].log_softmax(-1).detach()) < 0.002


@pytest.mark.slow
def test_exactly_one_bos_on_every_route(tmp_path):
    write_tiny("mistral", tmp_path)
    with Server("serve", "--port", "0", model=tmp_path) as server:
        for prompt in ("<s>Q: Hi", "Q: Hi"):
            body = {"prompt": prompt, "max_tokens": 1}
            ours = server.http.post("/generate/", json=body | {"prompt_template": "{prompt}"}).json()
            theirs = server.http.post("/v1/completions", json=body).json()["usage"]
            assert ours["prompt_tokens"] == theirs["prompt_tokens"] == 4
