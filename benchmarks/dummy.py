"""A checkpoint in the default GPU model's shape, for a machine that can download nothing."""

import json
import shutil
from importlib.resources import files
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from engine import Settings

_LAYERS, _WIDTH, _INNER, _HEADS, _KV_HEADS, _VOCABULARY, _GROUP = 32, 4096, 14336, 32, 8, 32000, 128
CONFIG = {
    "architectures": ["MistralForCausalLM"],
    "model_type": "mistral",
    "hidden_size": _WIDTH,
    "intermediate_size": _INNER,
    "num_hidden_layers": _LAYERS,
    "num_attention_heads": _HEADS,
    "num_key_value_heads": _KV_HEADS,
    "max_position_embeddings": 32768,
    "vocab_size": _VOCABULARY,
    "torch_dtype": "float16",
    "quantization_config": {
        "quant_method": "awq",
        "bits": 4,
        "group_size": _GROUP,
        "zero_point": True,
        "version": "gemm",
    },
}


def write_dummy_model(folder: Path) -> Settings:
    """Write a checkpoint with no real weights, which is enough for vLLM to build its config."""
    from transformers import AutoTokenizer

    shutil.copyfile(str(files("mistral_common") / "data/tokenizer.model.v1"), folder / "tokenizer.model")
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    AutoTokenizer.from_pretrained(folder, add_bos_token=True).save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    # With only float tensors, Spout would take the quantisation for a leftover in the config.
    save_file({"unused.qweight": np.zeros(1, np.int32)}, folder / "model.safetensors")
    return Settings(model=folder, engine_args={"load_format": "dummy"})


def write_random_model(folder: Path) -> Settings:
    """Write 4 GB of random weights. vLLM's dummy loader leaves packed integers unset, and skips the load time."""
    write_dummy_model(folder)
    random = np.random.default_rng(0)
    keys = _WIDTH // _HEADS * _KV_HEADS
    shapes = {f"self_attn.{name}_proj": (_WIDTH, keys if name in "kv" else _WIDTH) for name in "qkvo"}
    shapes |= {"mlp.gate_proj": (_WIDTH, _INNER), "mlp.up_proj": (_WIDTH, _INNER), "mlp.down_proj": (_INNER, _WIDTH)}
    ones = np.ones(_WIDTH, np.float16)
    layer: dict[str, np.ndarray] = {"input_layernorm.weight": ones, "post_attention_layernorm.weight": ones}
    for name, (inputs, outputs) in shapes.items():
        # The scales are small, and of both signs, so that no activation grows past float16.
        scales = random.normal(0, 0.05 / inputs**0.5, (inputs // _GROUP, outputs))
        layer[f"{name}.qweight"] = random.integers(-(2**31), 2**31, (inputs, outputs // 8), np.int32)
        layer[f"{name}.qzeros"] = np.full((inputs // _GROUP, outputs // 8), 0x77777777, np.int32)
        layer[f"{name}.scales"] = scales.astype(np.float16)
    tensors = {f"model.layers.{number}.{name}": value for number in range(_LAYERS) for name, value in layer.items()}
    embedding = random.standard_normal((_VOCABULARY, _WIDTH), np.float32)
    tensors |= {"model.embed_tokens.weight": embedding.astype(np.float16), "model.norm.weight": ones}
    tensors["lm_head.weight"] = (np.roll(embedding, 1, axis=1) / 20).astype(np.float16)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return Settings(model=folder)
