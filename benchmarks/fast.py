"""The fast-engine case: a real model cut to one layer, which on a CPU steps about as fast as a whole one on a GPU."""

import json
import shutil
from pathlib import Path

from engine import Settings
from engine.weights.fetch import prepare

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_fast_model(folder: Path) -> Settings:
    from safetensors.torch import load_file, save_file

    source = prepare(Settings(model=SOURCE)).folder
    for path in source.glob("*.json"):
        shutil.copyfile(path, folder / path.name)
    config = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 1}))
    weights = load_file(source / "model.safetensors")
    kept = {name: weight for name, weight in weights.items() if ".layers." not in name or ".layers.0." in name}
    save_file(kept, folder / "model.safetensors")
    return Settings(model=folder)
