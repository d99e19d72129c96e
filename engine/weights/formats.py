"""What a folder of weights holds, and whether a device can run it."""

import json
import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from types import UnionType
from typing import Any

from safetensors import SafetensorError, safe_open

from ..request.errors import SetupError
from ..request.types import Json
from ..settings import Device, Settings
from . import tensor_parallel
from .shape import expert_count, language_config

LEGACY_CONFIGS = ("quantize_config.json", "quant_config.json")
_PLUGINS = {"bitsandbytes": ("vllm-bnb-plugin", "bnb"), "gguf": ("vllm-gguf-plugin", "gguf")}
_TRAINER_STATE = ("optimizer", "scheduler", "scaler", "rng_state")
_SHARD = re.compile(r"(.+)-(?!00000)\d{5}-of-(\d{5})(\.\w+)")
INDEXES = {".safetensors": "model.safetensors.index.json", ".bin": "pytorch_model.bin.index.json"}


def read_json(path: Path) -> Json:
    """A checkpoint's JSON file, or nothing if it has none of that name."""
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError, RecursionError) as error:
        raise SetupError(f"{path} is not a JSON object: {error}") from None


def _expect(value: Any, kind: type | UnionType, path: Path, key: str) -> Any:
    """A value from one of a checkpoint's files, if it is of the kind that is read there."""
    if not isinstance(value, kind):
        raise SetupError(f"{path} has a bad {key}: {value!a:.60}. Correct it, or download the checkpoint again.")
    return value


def require_plugin(kind: str, source: str) -> None:
    from importlib.metadata import distributions

    plugin, extra = _PLUGINS[kind]
    if not any(distributions(name=plugin)):
        raise SetupError(
            f"{source} is a {kind} checkpoint, which vLLM reads only with {plugin}. "
            f"Install it, or Spout's extra for it: pip install '.[{extra}]'"
        )


def checkpoints_advice(names: Collection[str]) -> str | None:
    """What to do with a trainer's output folder, if these are the names in one."""
    found = {top for name in names if re.fullmatch(r"checkpoint-\d+", top := name.partition("/")[0])}
    if not (steps := sorted(found, key=lambda name: (len(name), name))):
        return None
    listed = ", ".join(steps if len(steps) <= 10 else [steps[0], "...", *steps[-8:]])
    return f"It is a trainer's output, with {listed}. Name the folder of one, such as the last"


def may_be_weights(name: str) -> bool:
    return name.endswith((".safetensors", ".bin", ".pt")) and not name.startswith((*_TRAINER_STATE, "training_args"))


def weight_files(names: Collection[str], index_folder: Path, source: str, allow_pickle: bool) -> list[str]:
    """Which of a checkpoint's files are the weights to load."""
    top = [name for name in names if "/" not in name and not name.startswith(".")]
    safe = [name for name in top if name.endswith(".safetensors") and not name.startswith("adapter_")]
    pickled = [
        name for name in top if name.endswith(".pt") or name.startswith("pytorch_model") and name.endswith(".bin")
    ]
    pickled = [name for name in pickled if not name.startswith(_TRAINER_STATE)]
    if not safe and not pickled:
        if any(name.endswith(".gguf") for name in names):
            require_plugin("gguf", source)
            raise SetupError(f"{source} holds GGUF files. Point SPOUT_MODEL at one of them, on this machine.")
        if advice := checkpoints_advice(names):
            raise SetupError(f"{source} holds no weights of its own. {advice}.")
        raise SetupError(f"{source} holds no weights. Point SPOUT_MODEL and SPOUT_REVISION at .safetensors files.")
    if not safe and not allow_pickle:
        raise SetupError(f"{source} has only pickled weights, which can run code. To trust them: SPOUT_ALLOW_PICKLE=1")
    found = safe or pickled
    index = index_folder / INDEXES[".safetensors" if safe else ".bin"]
    weight_map = _expect(read_json(index).get("weight_map", {}), dict, index, "weight_map")
    shards = {_expect(name, str, index, "weight_map") for name in weight_map.values()}
    # Quantisers often leave behind the index of the original, which lists none of the files that are there.
    if not shards.isdisjoint(found):
        # Saving or syncing over an older model leaves its files there, and nothing tells which one is the older.
        if (single := index.name.removesuffix(".index.json")) in found and single not in shards:
            raise SetupError(
                f"{source} holds two models: {single}, and the shards in {index.name}. Remove the old one."
            )
        return sorted(shards)
    # consolidated*.safetensors is a second copy of the same weights, in Mistral's own format.
    found = [name for name in found if not name.startswith("consolidated")] or found
    # Without an index, as in EXL2 checkpoints, only the names tell how many shards there are.
    if numbered := _SHARD.fullmatch(min(found)):
        stem, count, suffix = numbered.groups()
        return [f"{stem}-{number:05d}-of-{count}{suffix}" for number in range(1, int(count) + 1)]
    return sorted(found)


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    files: list[Path]
    config: Json
    format: str  # "plain", "exl2", "gguf", or the `quant_method` of its config.
    quantization: Json
    legacy_quantization: bool = False  # Its settings are outside config.json, where vLLM doesn't look.

    @property
    def weight_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.files)

    @property
    def end_tokens(self) -> set[int]:
        tokens: set[int] = set()
        generation = self.folder / "generation_config.json"
        for path, config in ((self.folder / "config.json", self.config), (generation, read_json(generation))):
            found = config.get("eos_token_id")
            listed = found if isinstance(found, list) else [found]
            tokens.update(_expect(token, int, path, "eos_token_id") for token in listed if token is not None)
        return tokens

    def splits_into(self, parts: int) -> bool:
        """Whether vLLM accepts this tensor-parallel size for it."""
        return tensor_parallel.splits_into(self.config, self.quantization, parts)


def inspect(folder: Path, allow_pickle: bool = False) -> Checkpoint:
    if folder.suffix == ".gguf" and folder.is_file():
        require_plugin("gguf", str(folder))
        return Checkpoint(folder, [folder], {}, "gguf", {})
    if not folder.is_dir():
        raise SetupError(f"{folder} is not a folder. Point SPOUT_MODEL at the one that holds config.json.")
    names = [path.name for path in folder.iterdir()]
    files = [folder / name for name in weight_files(names, folder, str(folder), allow_pickle)]
    # `Path.exists` would raise on a name from the index that is too long for a file.
    if missing := [path.name[:200] for path in [folder / "config.json", *files] if not os.path.exists(path)]:
        raise SetupError(f"{folder} lacks {', '.join(missing[:3])}. Copy or download the checkpoint again.")
    config = read_json(folder / "config.json")
    tensors = {name.rpartition(".")[2] for path in files if path.suffix == ".safetensors" for name in _tensors(path)}
    if "q_weight" in tensors:
        return Checkpoint(folder, files, config, "exl2", {})
    quantization, legacy = read_quantization(folder)
    if "qweight" in tensors and not quantization:
        raise SetupError(f"{folder} has quantised weights, but not their settings. Add its quantize_config.json.")
    return Checkpoint(folder, files, config, quantization.get("quant_method", "plain"), quantization, legacy)


def _tensors(path: Path) -> list[str]:
    try:
        with safe_open(path, "numpy") as weights:
            return list(weights.keys())
    except SafetensorError as error:
        raise SetupError(f"{path} is cut short, or a Git LFS pointer ({error}). Download it again.") from None


def read_quantization(folder: Path) -> tuple[Json, bool]:
    """A checkpoint's quantisation settings, and whether they came from an older, separate file."""
    path = folder / "config.json"
    if current := _expect(read_json(path).get("quantization_config") or {}, dict, path, "quantization_config"):
        saved_by_bnb = current.get("load_in_8bit") or current.get("load_in_4bit")
        return _checked({"quant_method": "bitsandbytes" if saved_by_bnb else "gptq"} | current, path), False
    for path in (folder / name for name in LEGACY_CONFIGS):
        if old := read_json(path):
            if "w_bit" in old or "zero_point" in old:
                sizes = {"bits": old.get("w_bit"), "group_size": old.get("q_group_size")}
                return _checked({"quant_method": "awq", "zero_point": True} | sizes | old, path), True
            return _checked(
                {"quant_method": "gptq", "desc_act": False, "sym": True, "group_size": -1} | old, path
            ), True
    return {}, False


def _checked(quantization: Json, path: Path) -> Json:
    """Only what Spout itself reads is checked. Each method's other settings are vLLM's to judge."""
    _expect(quantization.get("group_size"), int | None, path, "group_size")
    if _expect(quantization["quant_method"], str, path, "quant_method") in ("gptq", "compressed-tensors"):
        for rule in _expect(quantization.get("dynamic") or {}, dict, path, "dynamic").values():
            _expect(rule or {}, dict, path, "rule in dynamic")
        for scheme in _expect(quantization.get("config_groups", {}), dict, path, "config_groups").values():
            weights = _expect(scheme, dict, path, "scheme in config_groups").get("weights")
            _expect(weights or {}, dict, path, "weights in config_groups")
    return quantization


def act_order_schemes(quantization: Json) -> list[Json]:
    """The schemes of a compressed-tensors checkpoint whose layers have a g_idx. Other `actorder` values save none."""
    schemes = quantization.get("config_groups", {}).values()
    orders = ((scheme, (scheme.get("weights") or {}).get("actorder")) for scheme in schemes)
    return [scheme for scheme, order in orders if str(order).lower() in ("group", "dynamic", "true")]


def has_act_order(quantization: Json) -> bool:
    """Whether the inputs that share a scale can be scattered. With one group for all inputs, they can't."""
    if "config_groups" in quantization:
        return bool(act_order_schemes(quantization))
    # GPTQModel's `dynamic` overrides the settings for the layers that match a pattern.
    layers = [quantization, *(quantization | (rule or {}) for rule in (quantization.get("dynamic") or {}).values())]
    return any(layer.get("desc_act") and layer.get("group_size", -1) != -1 for layer in layers)


def check_runnable(folder: Path, settings: Settings, device: Device | None) -> None:
    """Refuse a checkpoint that vLLM can't run, from its configs alone. With no device, only if none can run it."""
    source = settings.model_name
    quantization, _ = read_quantization(folder)
    kind = quantization.get("quant_method", "plain")
    if kind == "bitsandbytes":
        require_plugin(kind, source)
    if settings.quantization == "8bit" and kind not in ("plain", "exl2"):
        raise SetupError(f"{source} is already quantised ({kind}), so unset SPOUT_QUANTIZATION=8bit.")
    problem = _problem(kind, quantization, device)
    if not problem and kind in ("gptq", "compressed-tensors") and has_act_order(quantization):
        problem = _act_order_problem(quantization, read_json(folder / "config.json"))
    if problem:
        raise SetupError(f"{source} can't run: {problem}. Choose another revision or checkpoint.")


def _act_order_problem(quantization: Json, config: Json) -> str | None:
    if expert_count(language_config(config)):
        return "a mixture of experts can't have act-order, as vLLM's kernels give all experts their inputs in one order"
    for scheme in act_order_schemes(quantization):
        weights = scheme["weights"]
        integers = weights.get("num_bits") in (4, 8) and weights.get("type", "int") == "int"
        if not integers or scheme.get("input_activations") or quantization.get("transform_config"):
            return "act-order needs 4- or 8-bit integer weights, without quantised activations or transforms"
    return None


def _problem(kind: str, quantization: Json, device: Device | None) -> str | None:
    bits = quantization.get("bits")
    if kind == "awq" and (bits != 4 or str(quantization.get("version", "gemm")).lower() != "gemm"):
        return "vLLM reads AWQ only at 4 bits in the GEMM layout"
    if kind == "gptq" and (not quantization.get("sym", True) or bits not in (4, 8)):
        return "vLLM reads GPTQ only when it is symmetric, at 4 or 8 bits"
    if device != "cpu" or kind in ("plain", "exl2", "awq"):
        return None
    if kind == "compressed-tensors":
        schemes = list(quantization.get("config_groups", {}).values())
        weights = [scheme.get("weights") or {} for scheme in schemes]
        four_bit = all(weight.get("num_bits") == 4 and weight.get("type", "int") == "int" for weight in weights)
        if four_bit and not any(scheme.get("input_activations") for scheme in schemes):
            return None
    elif kind == "gptq" and bits == 4:
        return None
    return f"of quantised checkpoints, a CPU runs only 4-bit integer weights, and this {kind} one needs a GPU"
