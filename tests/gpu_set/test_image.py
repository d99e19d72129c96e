"""The packages that ship, as far as they go without a GPU."""

import json
import os
import re
import shutil
import socket
import subprocess
from importlib.metadata import version
from pathlib import Path

import pytest

from benchmarks.dummy import write_dummy_model
from tests.support import models
from tests.support.checkpoints import load_tiny
from tests.support.fine_tunes import quantise_briefly
from tests.support.models import CHAT, ROOT, assert_greedy
from tests.support.processes import UV, Server, run
from tests.support.runners import SITE, no_network

pytestmark = [pytest.mark.gpu_set, pytest.mark.timeout(1800)]

# The name, capability and MiB; then vLLM's attention backend, 4-bit kernel and tokens a step.
CARDS = {
    "V100": ("Tesla V100-SXM2-16GB", 70, 16384),
    "T4": ("Tesla T4", 75, 15360, "TRITON_ATTN", "MarlinLinearKernel", 2048),
    "L40S": ("NVIDIA L40S", 89, 46068, "FLASH_ATTN", "MarlinLinearKernel", 2048),
    "A100": ("NVIDIA A100-SXM4-80GB", 80, 81920, "FLASH_ATTN", "MarlinLinearKernel", 2048),
    "H100": ("NVIDIA H100 80GB HBM3", 90, 81559, "FLASH_ATTN", "MacheteLinearKernel", 8192),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A checkpoint in the default model's shape."""
    return write_dummy_model(tmp_path_factory.mktemp("model")).model


@pytest.fixture
def on_cards(image, pretend_driver, model, tmp_path_factory):
    def start(*command, card="H100", count=1, driver="580.65.06", prefix=(), **variables):
        name, capability, memory, *_ = CARDS[card]
        pretend = {"NAME": name, "CAPABILITY": capability, "MIB": memory, "COUNT": count, "DRIVER": driver}
        variables = {"SPOUT_MODEL": model, "SPOUT_CACHE_DIR": str(tmp_path_factory.getbasetemp() / "cache")} | variables
        variables |= {f"PRETEND_{key}": str(value) for key, value in pretend.items()}
        with no_network() as offline:
            paths = {"PYTHONPATH": f"{image.source}{os.pathsep}{SITE}", "LD_LIBRARY_PATH": str(pretend_driver)}
            variables = os.environ | image.variables | offline | paths | variables
            command = [*prefix, image.python, *command]
            return subprocess.run(command, cwd=image.source, env=variables, capture_output=True, text=True)

    return start


@pytest.fixture
def derive(on_cards):
    def derived(**options):
        done = on_cards(Path(__file__).with_name("derive.py"), **options)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return derived


@pytest.mark.parametrize(("count", "used"), [(1, 1), (2, 2), (3, 2), (8, 8)])
@pytest.mark.parametrize("card", ["T4", "L40S", "A100", "H100"])
def test_what_vllm_derives_from_our_arguments(derive, card, count, used):
    attention, kernel, batched_tokens = CARDS[card][3:]
    expected = {
        "dtype": "torch.float16",
        "kernels": [kernel],
        "attention": attention,
        "tensor_parallel_size": used,
        "batched_tokens": batched_tokens,
        "sequences": 80,
        "graph_sizes": [1, 2, 4, *range(8, 81, 8)],
        "compiles": True,
        "start_method": "fork",
        "cuda_started": False,
    }
    derived = derive(card=card, count=count)
    assert {name: derived[name] for name in expected} == expected


def test_a_second_start_would_find_the_compile_cache_and_ninja(derive, image, model, tmp_path):
    first = derive(SPOUT_CACHE_DIR=str(tmp_path / "cache"))
    moved = shutil.copytree(model, tmp_path / "model", copy_function=os.symlink)
    second = derive(SPOUT_CACHE_DIR=str((tmp_path / "cache").rename(tmp_path / "moved")), SPOUT_MODEL=str(moved))
    assert Path(first["cache"]).is_relative_to(tmp_path) and first["cache_key"] == second["cache_key"]
    assert first["ninja"] == str(image.python.with_name("ninja"))


@pytest.mark.parametrize(
    ("arguments", "graphs"),
    [
        ('{"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}}', "FULL_DECODE_ONLY"),
        ('{"enforce_eager": true}', "NONE"),
    ],
)
def test_the_documented_fast_starts_skip_compiling(derive, arguments, graphs):
    assert arguments in (ROOT / "docs/operations.md").read_text()
    derived = derive(SPOUT_ENGINE_ARGS=arguments)
    assert (derived["compiles"], derived["graphs"]) == (False, graphs)


@pytest.fixture(scope="module")
def quantised(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quantised")
    load_tiny().bfloat16().save_pretrained(folder / "plain")
    models.smol_tokenizer().save_pretrained(folder / "plain")
    return quantise_briefly(folder / "plain", folder / "awq")


@pytest.mark.parametrize("card", ["T4", "L40S", "A100", "H100"])
def test_what_spout_quantize_writes_gets_the_fast_kernels(derive, quantised, card):
    derived = derive(card=card, SPOUT_MODEL=str(quantised))
    assert derived["kernels"] == [CARDS[card][4]]
    assert derived["dtype"] == ("torch.float16" if card == "T4" else "torch.bfloat16")


def test_an_old_driver_with_the_compatibility_package_spawns_the_core(derive, pretend_driver):
    assert derive(driver="550.54.15", VLLM_CUDA_COMPATIBILITY_PATH=str(pretend_driver))["start_method"] == "spawn"


@pytest.mark.parametrize(
    ("host", "message"),
    [
        ({"driver": "550.54.15", "VLLM_CUDA_COMPATIBILITY_PATH": "/nowhere"}, "driver is 550.54.15"),
        ({"card": "V100"}, "compute capability 7.0"),
        ({"count": 0}, "finds no NVIDIA GPU"),
    ],
)
def test_a_host_that_cannot_work_is_refused_before_the_download(on_cards, host, message):
    done = on_cards("-m", "engine", "run", "Hi", SPOUT_MODEL="", **host)
    assert done.returncode == 1 and message in done.stderr and len(done.stderr.splitlines()) == 1


def test_two_gpus_with_dockers_shared_memory_are_refused(on_cards):
    mount = f'{shutil.which("mount")} -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
    prefix = [shutil.which("unshare"), "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    done = on_cards("-m", "engine", "run", "Hi", count=2, prefix=prefix)
    assert done.returncode == 1 and "--shm-size" in done.stderr.splitlines()[-1]


def test_the_predictor_gets_as_far_as_its_first_cuda_call(on_cards):
    done = on_cards("-m", "engine", "cog", "--port", "0")
    assert done.returncode == 1
    assert re.search("spout: vLLM could not start while loading the weights: .*(CUDA|NVIDIA)", done.stderr)


def test_the_image_streams_once_vllm_is_swapped_for_its_cpu_build(image, tmp_path):
    """The command and the source are the image's, and so is every package that the two sets share."""
    install = [*UV, "pip", "install", "--python", image.python, "--target", tmp_path, "--no-deps"]
    cpu, gpu = ((ROOT / f"requirements/{name}.txt").read_text().split() for name in ("cpu", "gpu"))
    links = [f"--find-links={link}" for link in os.environ.get("PIP_FIND_LINKS", "").split()]
    run(*install, *links, f"torch=={version('torch').partition('+')[0]}", *set(cpu) - set(gpu))
    run(*install, "-r", ROOT / "requirements/cpu-vllm.txt")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    variables = image.variables | {"PYTHONPATH": str(tmp_path), "PORT": str(port), "VLLM_TARGET_DEVICE": "cpu"}
    command = [image.python, "-m", "cog.server.http", "--host", "127.0.0.1"]
    with Server(
        command=command,
        url=f"http://127.0.0.1:{port}",
        ready="Loaded in|initialization failed",
        folder=image.source,
        variables=variables,
    ) as cog:
        cog.wait_for(lambda: cog.http.get("/health-check").json()["status"] != "STARTING")
        assert cog.http.get("/health-check").json()["version"]["coglet"] == "0.23.1"
        assert_greedy("".join(cog.stream_text(CHAT)), CHAT)
        assert cog.predict_text(models.HEAL).startswith("//")
        assert_greedy(cog.predict_text(models.MIX), CHAT)
