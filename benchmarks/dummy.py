"""A checkpoint in the default GPU model's shape, for a machine that can download nothing."""

import json
import shutil
from importlib.resources import files
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from engine import Settings

CONFIG = {
    "architectures": ["MistralForCausalLM"],
    "model_type": "mistral",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 32768,
    "vocab_size": 32000,
    "torch_dtype": "float16",
    "quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"},
}


def write_dummy_model(folder: Path) -> Settings:
    from transformers import AutoTokenizer

    shutil.copyfile(str(files("mistral_common") / "data/tokenizer.model.v1"), folder / "tokenizer.model")
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    AutoTokenizer.from_pretrained(folder, add_bos_token=True).save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    save_file({"unused.weight": np.zeros(1, np.float16)}, folder / "model.safetensors")
    return Settings(model=folder, engine_args={"load_format": "dummy"})
