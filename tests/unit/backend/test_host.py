"""What a start finds out about its host, and how it tells a slow start from one that has stopped."""

import os
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest

from engine import Settings, SetupError
from engine.backend.vllm import cgroup
from engine.backend.vllm.environment import environment
from engine.backend.vllm.hardware import Hardware, check_gpu, check_shared_memory, cuda_is_started, find_hardware
from engine.backend.vllm.phases import StallDetector

A100 = Hardware("gpu", 1, (8, 0), name="NVIDIA A100", driver="580.65.06", cuda="13.0")


@pytest.fixture
def own_variables(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", dict(os.environ, VLLM_CUDA_COMPATIBILITY_PATH=str(tmp_path)))


def test_a_gpu_install_without_a_gpu_says_so(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    with pytest.raises(SetupError, match="finds no NVIDIA GPU"):
        find_hardware("gpu")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"name": "Tesla V100", "capability": (7, 0)}, "V100 has compute capability 7.0, and vLLM needs 7.5"),
        ({"driver": "570.195.03"}, "driver is 570.195.03.* CUDA 13.0 needs 580.* install cuda-compat-13-0"),
        ({"driver": "570.195.03", "name": "NVIDIA GeForce RTX 4090"}, "needs 580.* CUDA 12 build"),
        ({"driver": "470.82", "cuda": "12.9"}, "CUDA 12.9 needs 525"),
    ],
)
def test_a_host_that_cannot_run_vllm_gets_one_line(changes, message, own_variables):
    with pytest.raises(SetupError, match=rf"\A.*{message}.*\Z"):
        check_gpu(replace(A100, **changes))


@pytest.mark.parametrize(
    ("driver", "cuda", "used"), [("535.1", "13.0", True), ("580.1", "13.0", False), ("535.1", "12.9", False)]
)
def test_forward_compatibility_is_used_only_with_an_old_driver(driver, cuda, used, own_variables, tmp_path):
    (tmp_path / "libcuda.so.1").touch()
    check_gpu(replace(A100, driver=driver, cuda=cuda))
    assert os.environ.get("LD_LIBRARY_PATH", "").startswith(str(tmp_path)) == used


def test_a_gpu_needs_a_c_compiler(own_variables):
    os.environ |= {"PATH": "", "CC": ""}
    with pytest.raises(SetupError, match="needs a C compiler"):
        check_gpu(A100)


@pytest.mark.parametrize(("status", "started"), [(0, True), (3, False), (None, False)])
def test_a_started_driver_is_seen_without_starting_it(status, started, monkeypatch):
    """The driver answers 3 until it is started. With None, the process hasn't loaded it."""

    def open_library(name, mode):
        assert mode == os.RTLD_NOLOAD
        if status is None:
            raise OSError(name)
        return SimpleNamespace(cuDeviceGetCount=lambda _: status)

    monkeypatch.setattr("ctypes.CDLL", open_library)
    assert cuda_is_started() is started


def test_only_several_workers_need_shared_memory(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=64 * 2**20))
    check_shared_memory(1)
    with pytest.raises(SetupError, match="2 workers need at least 241 MiB .* has 64.*--shm-size"):
        check_shared_memory(2)


V1 = {"cpu/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("membership", "files", "threads"),
    [
        ("0::/", {"cpu.max": "100000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 8),
        ("0::/pod/app", {"pod/cpu.max": "250000 100000", "pod/app/cpu.max": "max 100000"}, 2),
        # In a Docker container, the cgroup's own folder is mounted as the root.
        ("2:cpu,cpuacct:/docker/a1\n0::/", V1 | {"cpu/cpu.cfs_quota_us": "300000"}, 3),
        ("2:cpu,cpuacct:/", V1 | {"cpu/cpu.cfs_quota_us": "-1"}, 8),
    ],
)
def test_threads_keep_within_the_cpu_quota(membership, files, threads, cgroups, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 8)
    cgroups(membership, files)
    assert environment(Settings(), "cpu")["OMP_NUM_THREADS"] == str(threads)


@pytest.mark.parametrize(
    ("membership", "name"), [("0::/", "memory.max"), ("4:memory:/", "memory/memory.limit_in_bytes")]
)
def test_memory_keeps_within_its_limit(membership, name, cgroups):
    cgroups(membership, {name: "1000000"})
    assert cgroup.usable_memory() == 1_000_000


@pytest.fixture
def cgroups(monkeypatch, tmp_path):
    monkeypatch.setattr(cgroup, "MOUNT", tmp_path)
    monkeypatch.setattr(cgroup, "MEMBERSHIP", tmp_path / "membership")

    def write(membership, files):
        for name, text in (files | {"membership": membership}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


@pytest.mark.parametrize(
    ("work_by_second", "stalls_at"),
    [
        pytest.param(lambda second: second, None, id="compiling for an hour"),
        pytest.param(lambda second: second // 50, None, id="10 MB of a download every 50 s"),
        pytest.param(lambda second: min(second, 100), 220, id="paused after 100 s"),
        pytest.param(lambda second: second / 500, 120, id="only polling"),
    ],
)
def test_a_slow_start_is_no_stall(work_by_second, stalls_at):
    detector = StallDetector(120)
    assert next((s for s in range(1, 3600) if detector.stalled(work_by_second(s), 1)), None) == stalls_at
