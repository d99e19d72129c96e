"""What `cog build` makes, without Docker: cog.yaml's steps in a new environment, and a copy of the source."""

import json
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml

from engine.frontends.cog.schema import openapi_schema
from tests.support.models import ROOT
from tests.support.processes import UV, run

CONFIG = yaml.safe_load((ROOT / "cog.yaml").read_text())


@dataclass
class Image:
    python: Path
    source: Path
    variables: dict


@pytest.fixture(scope="package")
def image(tmp_path_factory):
    folder, build = tmp_path_factory.mktemp("image"), CONFIG["build"]
    python = folder / "env/bin/python"
    run(*UV, "venv", "--seed", "--python", build["python_version"], folder / "env")
    # As in Cog's base image, `python` is on the PATH and the folder that pip puts programs in is not.
    (folder / "bin").mkdir()
    (folder / "bin/python").write_text(f'#!/bin/sh\nexec {python} "$@"\n')
    (folder / "bin/python").chmod(0o755)
    for program in ("gcc", "as", "ld", "sh", "uname", "lscpu"):
        (folder / "bin" / program).symlink_to(shutil.which(program))
    variables = {"PATH": str(folder / "bin"), "PYTHONPATH": "", "COG_PREDICT_TYPE_STUB": CONFIG["predict"]}

    lines = (ROOT / build["python_requirements"]).read_text().splitlines()
    (folder / "requirements.txt").write_text("\n".join(line for line in lines if not re.match("cog(let)?==", line)))
    install = [*UV, "pip", "install", "--python", python, "--compile-bytecode"]
    run(*install, "-r", folder / "requirements.txt")
    run(*install, f"cog=={build['sdk_version']}")
    # Stands for the day when the newest coglet is not ours.
    run(*UV, "pip", "uninstall", "--python", python, "coglet")
    for command in build["run"]:
        run("sh", "-c", command, env=os.environ | variables)

    ignored = [line.removeprefix("**/") for line in (ROOT / ".dockerignore").read_text().splitlines()]
    source = shutil.copytree(ROOT, folder / "src", ignore=shutil.ignore_patterns(*ignored, ".cog", "models"))
    (source / ".cog").mkdir()
    (source / ".cog/openapi_schema.json").write_text(json.dumps(openapi_schema(source / "predict.py")))
    yield Image(python, source, variables)
    shutil.rmtree(folder)


@pytest.fixture(scope="package")
def pretend_driver(image, tmp_path_factory):
    """A folder with an NVML that reports pretend cards, and a libcuda that fails every call."""
    folder = tmp_path_factory.mktemp("driver")
    libraries = list(image.python.parents[1].glob("lib/*/site-packages/vllm/**/*.so"))
    names = set(re.findall(r"\bcu[A-Z]\w+", run("nm", "--dynamic", "--undefined-only", *libraries)))
    names |= {"cuInit", "cuDeviceGetCount"}  # These are called through ctypes.
    (folder / "cuda.c").write_text("".join(f"int {name}(void) {{ return 100; }}\n" for name in names))
    for name, code in (("libcuda", folder / "cuda.c"), ("libnvidia-ml", Path(__file__).with_name("pretend_nvml.c"))):
        run("gcc", "-shared", "-fPIC", f"-Wl,-soname,{name}.so.1", "-o", folder / f"{name}.so.1", code)
    return folder
