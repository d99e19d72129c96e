"""Writes a 4-bit checkpoint in AWQ's format. auto-round chooses the weights."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import asdict, dataclass
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from ..request.errors import SetupError
from ..request.types import Json
from ..runtime.processes import die_with_parent
from ..settings import Device, Settings
from .download import is_small_file
from .fetch import Prepared
from .formats import INDEXES, read_json
from .shape import head_size, positive, text_config

GROUP_SIZES = (128, 64, 32)  # Those that vLLM's Marlin kernel takes.
_WIDTH = re.compile(r"hidden_size|intermediate_size|lora_rank|ffn_dim")
_AWQ_KEYS = ("quant_method", "bits", "group_size", "zero_point", "version", "modules_to_not_convert")
_TOKENIZER_FILE = re.compile(r"token|vocab|merges|chat_template|\.model$")
# These describe the source's weights, or the training run.
_NOT_COPIED = re.compile(r"config\.json|spout\.json|adapter_.*|quant.*|.*\.index\.json")
_QUIET = {"AR_LOG_LEVEL": "ERROR", "TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}


@dataclass(frozen=True)
class Recipe:
    """Each block of the model is tuned for `iterations` steps, on batches from `samples` texts of `length` tokens."""

    iterations: int
    samples: int
    length: int
    batch_size: int
    group_size: int = GROUP_SIZES[0]


# A GPU gets auto-round's own defaults, which would take a CPU days.
RECIPES = {"gpu": Recipe(200, 128, 2048, 8), "cpu": Recipe(100, 48, 256, 4)}


def auto_round_version() -> str:
    try:
        return version("auto-round")
    except PackageNotFoundError:
        raise SetupError("Quantising needs auto-round. Install cog-spout with its quantize extra.") from None


def choose_group_size(config: Json, wanted: int | None = None) -> int:
    """The largest group that divides the inputs of every layer. It gives the smallest and fastest checkpoint."""
    if not (text := text_config(config)):
        raise SetupError("The model's config.json doesn't give its dimensions, so no group size can be chosen.")
    widths = {value for name, value in text.items() if _WIDTH.search(name) and positive(value)}
    widths.add(text["num_attention_heads"] * (positive(text.get("v_head_dim")) or head_size(text)))
    for size in [wanted] if wanted else GROUP_SIZES:
        if not (misfits := sorted(width for width in widths if width % size)):
            return size
    raise SetupError(f"The model has layers with {misfits[0]:,} inputs, which can't be cut into groups of {size}.")


def write_awq(
    source: Prepared, samples: list[list[int]], recipe: Recipe, folder: Path, settings: Settings, device: Device
) -> None:
    """Fill the empty `folder` with a whole checkpoint. Each of `samples` has the same length."""
    scratch = folder / "auto-round"
    job = asdict(recipe) | {"model": str(source.folder), "output": str(scratch), "result": str(scratch / "result")}
    job |= {"samples": samples, "batch_size": min(recipe.batch_size, len(samples)), "device": device}
    _run_worker(job | {"trust_remote_code": settings.trust_remote_code}, scratch)
    made = scratch / "result"
    for path in [*made.glob("*.safetensors"), *made.glob(INDEXES[".safetensors"])]:
        path.chmod(folder.stat().st_mode & 0o666)  # safetensors writes files that only their owner can read.
        path.rename(folder / path.name)
    quantization = read_json(made / "config.json")["quantization_config"]
    # auto-round's config says float16 for every model, which overflows in some that were trained in bfloat16.
    config = source.config | {"quantization_config": {key: quantization[key] for key in _AWQ_KEYS}}
    config |= {key: "bfloat16" for key in ("dtype", "torch_dtype") if config.get(key) == "float32"}
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    shutil.rmtree(scratch)
    for name, path in _side_files(source, settings.trust_remote_code).items():
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, folder / name)


def _run_worker(job: Json, scratch: Path) -> None:
    scratch.mkdir()
    package = __name__.rpartition(".")[0]
    path = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, "-P", "-m", f"{package}.quantize_worker"],
        input=json.dumps(job).encode(),
        stdout=sys.stderr,
        env=_QUIET | os.environ | {"PYTHONPATH": path, "AR_WORK_SPACE": str(scratch / "work")},
        preexec_fn=partial(die_with_parent, os.getpid()),
    )
    if done.returncode == -9:
        raise SetupError("auto-round was killed, as happens when memory runs out.")
    if done.returncode:
        raise SetupError("auto-round could not quantise the model, for the reason above.")


def _side_files(source: Prepared, with_code: bool) -> dict[str, Path]:
    """The files other than weights that serving needs, as they are. Saving them anew could change the tokenizer."""

    def listed(folder: Path, of_tokenizer: bool) -> dict[str, Path]:
        paths = [*folder.iterdir(), *folder.glob("additional_chat_templates/*")]
        named = {str(path.relative_to(folder)): path for path in paths if path.is_file()}
        return {
            name: path
            for name, path in named.items()
            if (is_small_file(name, with_code) or name.startswith(("LICENSE", "NOTICE")))
            and not (name.startswith(".") or _NOT_COPIED.fullmatch(name))
            and bool(_TOKENIZER_FILE.search(name)) == of_tokenizer
        }

    return listed(source.folder, of_tokenizer=False) | listed(source.tokenizer, of_tokenizer=True)
