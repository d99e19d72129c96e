"""Adapters that peft writes, and peft as the reference for their answers."""

import json
import shutil
from pathlib import Path

from .models import SMALL, small_folder


def load_model(folder=None):
    """A checkpoint in float32, as the class that its config names. By default it is the small model."""
    import torch
    import transformers

    folder = Path(folder or small_folder())
    architecture = json.loads((folder / "config.json").read_text())["architectures"][0]
    return getattr(transformers, architecture).from_pretrained(folder, dtype=torch.float32)


def write_adapter(folder, seed=0, base=None, base_name=None, strength=0.16, **options):
    """Save a LoRA with random weights, whose greedy answers differ from the base's and from another seed's.

    `base` is a checkpoint's folder, and `base_name` is its name in the adapter's config. `options` go to `LoraConfig`.
    """
    import torch
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(**{"r": 8, "lora_alpha": 16, "target_modules": ["q_proj", "v_proj", "down_proj"]} | options)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = get_peft_model(load_model(base), config)
        for name, weight in model.named_parameters():
            if "lora_" in name and not weight.any():
                weight.normal_(std=strength)
    model.save_pretrained(folder)
    edit_config(folder, base_model_name_or_path=base_name or str(base or SMALL))
    return Path(folder)


def edit_config(folder, **options):
    path = Path(folder, "adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | options))


def copy_adapter(source, folder, **options):
    """A copy, with these options changed in its config."""
    shutil.copytree(source, folder)
    edit_config(folder, **options)
    return folder


def reference_with(adapter, base=None):
    """peft's model. `base` is a folder, or a model such as the dequantised one of `write_awq`, which this changes."""
    from peft import PeftModel

    return PeftModel.from_pretrained(base if hasattr(base, "forward") else load_model(base), adapter)


def adapter_greedy(adapter, ids, count, base=None):
    """The token ids of peft's greedy answer."""
    import torch

    output = reference_with(adapter, base).generate(
        input_ids=torch.tensor([ids]), max_new_tokens=count, do_sample=False
    )
    return output[0, len(ids) :].tolist()
