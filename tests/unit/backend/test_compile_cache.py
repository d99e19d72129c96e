"""Compiled code and the memory profile are found again in a cache that has moved, or that is read-only."""

import json
import os
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from engine import Settings
from engine.backend.vllm.arguments import engine_arguments
from engine.backend.vllm.compile_cache import CACHES, cache_variables, reuse_compiled
from engine.backend.vllm.cpu import has_v1_runner
from engine.backend.vllm.environment import apply_environment, environment
from engine.backend.vllm.hardware import find_hardware
from engine.backend.vllm.startup import configure, import_vllm
from engine.settings import installed_device
from engine.weights.fetch import prepare
from tests.support.models import small_folder

on_the_gpus_vllm = pytest.mark.skipif(has_v1_runner(), reason="only the GPU's vLLM compiles")


@pytest.fixture
def start(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))

    def start(cache, writable=True):
        monkeypatch.setattr("os.access", lambda path, _: writable or not Path(path).is_relative_to(cache))
        for name, folder in cache_variables(cache).items():
            monkeypatch.setenv(name, folder)
        reuse_compiled(cache)

    return start


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_read_only_cache_is_copied_to_where_the_compilers_can_write(start, tmp_path):
    for folder in CACHES.values():
        (kernel := tmp_path / "baked/spout" / folder / "key/kernel").parent.mkdir(parents=True)
        kernel.write_text(folder)
        kernel.chmod(0o444)
    before = contents(tmp_path / "baked")
    start(tmp_path / "baked", writable=False)
    for name, folder in CACHES.items():
        kernel = Path(os.environ[name], "key/kernel")
        assert kernel.is_relative_to(tmp_path / "home") and kernel.read_text() == folder
        assert kernel.stat().st_mode & 0o200
    assert contents(tmp_path / "baked") == before


def test_a_folder_that_the_user_chose_is_left_alone(monkeypatch, tmp_path):
    (listing := tmp_path / "spout/triton/key/__grp__a").parent.mkdir(parents=True)
    listing.write_text(text := json.dumps({"child_paths": {"a": "/old/a"}}))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "mine"))
    reuse_compiled(tmp_path)
    assert listing.read_text() == text and not (tmp_path / "mine").exists()


@pytest.mark.each_vllm
@on_the_gpus_vllm
@pytest.mark.parametrize("writable", [True, False])
def test_triton_finds_its_kernel_after_a_move(start, tmp_path, writable):
    from triton.runtime.cache import FileCacheManager

    start(tmp_path / "here")
    manager = FileCacheManager("key")
    manager.put_group("kernel.json", {"kernel.cubin": manager.put(b"code", "kernel.cubin")})
    for damaged in ("", "[]", '{"child_paths": 1}'):
        FileCacheManager(f"damaged{len(damaged)}").put(damaged, "__grp__other.json")
    start(tmp_path / "here")
    (tmp_path / "here").rename(tmp_path / "there")
    start(tmp_path / "there", writable)
    assert Path(FileCacheManager("key").get_group("kernel.json")["kernel.cubin"]).read_bytes() == b"code"


@pytest.mark.each_vllm
@on_the_gpus_vllm
def test_vllms_keys_follow_the_model_and_its_memory_and_not_its_path(tmp_path):
    apply_environment(Settings(), device := installed_device())
    import_vllm(device)
    import pickle

    from vllm.config.utils import hash_config

    from engine.backend.vllm.patches.compile_key import key_by_content

    def key(folder, **engine_args):
        """The compile cache's key and the memory profile's are both made from this."""
        settings = Settings(model=folder, engine_args={"kv_cache_memory_bytes": 2**28} | engine_args)
        prepared = prepare(settings)
        config = configure(arguments := engine_arguments(settings, prepared, find_hardware(device), False))
        key_by_content(config, prepared, arguments)
        return hash_config(pickle.loads(pickle.dumps(config)))  # As a spawned worker gets it.

    first = key(small_folder())
    moved = shutil.copytree(small_folder(), tmp_path / "moved")
    assert key(moved) == first != key(moved, gpu_memory_utilization=0.3)
    weights = load_file(moved / "model.safetensors")
    (other := shutil.copytree(moved, tmp_path / "other") / "model.safetensors").unlink()
    save_file(weights | {"model.norm.weight": weights["model.norm.weight"].float()}, other)
    assert key(other.parent) != first


def test_the_memory_profile_is_reused_only_on_one_host():
    across = Settings(engine_args={"distributed_executor_backend": "ray"})
    assert [environment(one, "gpu")["VLLM_ENABLE_STARTUP_PLAN"] for one in (Settings(), across)] == ["1", "0"]
