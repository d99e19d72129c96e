"""Spout outside its checkout. The new environment borrows this one's vLLM, to save gigabytes."""

import shutil
import subprocess
import sys
import sysconfig
from functools import cache

import pytest
import yaml

from tests.support.models import CHAT, ROOT, assert_greedy
from tests.support.processes import UV, environment, run


def install(package, folder):
    """A new environment with this package. Returns its folder of programs."""
    run(*UV, "venv", "--python", sys.executable, folder)
    run(*UV, "pip", "install", "--python", folder / "bin/python", "--no-deps", package)
    (site,) = folder.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "bin"


@cache
def installed(source, base):
    """The `spout` command from a wheel or a git URL, whose source is then gone. All tests share it."""
    root = base / f"from-{source}"
    copy = root / "source"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "models"))
    if source == "wheel":
        run(*UV, "build", "--wheel", "--python", sys.executable, copy)
        (package,) = copy.glob("dist/cog_spout-*.whl")
    else:
        for step in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=test", "commit", "-m", "test"]):
            run("git", "-C", copy, *step)
        package = f"git+{copy.as_uri()}"
    programs = install(package, root / "env")
    shutil.rmtree(copy)
    return programs / "spout"


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_spout_run_works_when_installed(source, tmp_path, tmp_path_factory):
    spout = installed(source, tmp_path_factory.getbasetemp())
    variables = environment(template="chatml") | {"PYTHONPATH": ""}
    fields = CHAT | {
        "messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": CHAT["prompt"]}]
    }
    flags = ["--system-prompt", "Be brief.", "--temperature", "0", "--max-new-tokens", "12"]
    assert_greedy(run(spout, "run", CHAT["prompt"], *flags, cwd=tmp_path, env=variables), fields)


def test_the_wheel_has_every_file_of_the_package(tmp_path_factory):
    def files(folder):
        return {path.relative_to(folder) for path in folder.rglob("*") if "__pycache__" not in path.parts}

    (package,) = installed("wheel", tmp_path_factory.getbasetemp()).parents[1].glob("lib/*/site-packages/spout")
    assert not files(ROOT / "engine") - files(package)


def test_the_launcher_spares_a_venv_that_it_did_not_make(tmp_path):
    shutil.copy(ROOT / "spout", tmp_path)
    (tmp_path / ".venv").mkdir()
    (tmp_path / ".venv/pyvenv.cfg").touch()
    done = subprocess.run([sys.executable, tmp_path / "spout", "--help"], capture_output=True, text=True)
    assert done.returncode == 1 and "was not made by ./spout" in done.stderr
    assert (tmp_path / ".venv/pyvenv.cfg").exists()


def test_the_gpu_set_resolves_for_the_images_python():
    version = yaml.safe_load((ROOT / "cog.yaml").read_text())["build"]["python_version"]
    target = ["--python-version", version, "--python-platform", "x86_64-manylinux_2_35", "--python", sys.executable]
    assert "vllm==0.32.0" in run(*UV, "pip", "compile", ROOT / "requirements/gpu.txt", *target)
