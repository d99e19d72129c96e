"""The files of models and adapters that pass every check of `prepare`, and are far too small to run."""

import json
import os
from contextlib import contextmanager

import numpy as np
from safetensors.numpy import save

from .checkpoints import pack_exl2
from .hub import COMMIT

INDEX = "model.safetensors.index.json"
LAYER = "model.layers.0.self_attn.q_proj"
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
# The stand-in Hub can be told to stop halfway through files above this size, which only the last shard is.
LARGE = 10**5
LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}
LLAMA_8B_BYTES = 16_060_522_496


def encode(value):
    return json.dumps(value).encode()


def weights(name=LAYER, value=1, rows=8):
    return save({f"{name}.weight": np.full((rows, 8), value, np.float32)})


def index(*files):
    return encode({"weight_map": {f"tensor{number}": file for number, file in enumerate(files)}})


def model_files(version=1):
    return {
        "config.json": encode({"vocab_size": 8, "version": version}),
        "tokenizer.json": b"{}",
        INDEX: index(*SHARDS),
        SHARDS[0]: weights(value=version),
        SHARDS[1]: weights("other", version, rows=LARGE),
    }


def adapter_files(base, version=1):
    config = {"r": 2, "lora_alpha": version, "target_modules": ["q_proj"], "base_model_name_or_path": base}
    shapes = {"A": (2, 8), "B": (8, 2)}
    matrices = {f"{LAYER}.lora_{side}.weight": np.full(shape, version, np.float32) for side, shape in shapes.items()}
    return {"adapter_config.json": encode(config), "adapter_model.safetensors": save(matrices)}


def exl2_files():
    parts, _ = pack_exl2(np.ones((32, 32), np.float32), [(4, 32)], np.random.default_rng(0))
    tensors = {f"{LAYER}.{name}": np.ascontiguousarray(part) for name, part in parts.items()}
    return {"config.json": b"{}", "tokenizer.json": b"{}", "output.safetensors": save(tensors)}


def write_files(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def cache_as_runpod(cache, name, files):
    repository = cache / f"models--{name.lower().replace('/', '--')}"
    write_files(repository, {"refs/main": COMMIT.encode()})
    return write_files(repository / "snapshots" / COMMIT, files)


@contextmanager
def read_only(folder):
    """Yields the start of a command that can't write to the folder. Root must give up a capability for that."""
    modes = {path: path.stat().st_mode for path in [folder, *folder.rglob("*")] if not path.is_symlink()}
    for path, mode in modes.items():
        path.chmod(mode & ~0o222)
    try:
        yield ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"] if os.geteuid() == 0 else []
    finally:
        for path, mode in modes.items():
            path.chmod(mode)
