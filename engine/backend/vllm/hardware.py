"""What the host has, and the checks that it can run the installed vLLM. None of this starts CUDA."""

import ctypes
import logging
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from ...request.errors import SetupError
from ...settings import Device

log = logging.getLogger("spout")

MINIMUM_CAPABILITY = (7, 5)
# The oldest driver for each major version of CUDA.
MINIMUM_DRIVERS = {12: 525, 13: 580}
SHARED_MEMORY = Path("/dev/shm")
# vLLM wants this much free for each worker's queue of results: ten chunks of 24 MiB, and their flags.
_QUEUE_MIB = 241


@dataclass(frozen=True)
class Hardware:
    device: Device
    gpus: int = 0
    capability: tuple[int, ...] = (0, 0)
    bfloat16: bool = False
    name: str = ""
    driver: str = ""
    cuda: str = ""
    """The version that torch and vLLM were built for."""


def find_hardware(device: Device) -> Hardware:
    """With several GPUs, the name and the capability are those of the first."""
    import torch

    if device == "cpu":
        try:
            ctypes.CDLL("libnuma.so.1")
        except OSError:
            raise SetupError("vLLM's CPU build needs libnuma. Install it: apt-get install libnuma1") from None
        name = f"{os.uname().machine} with {torch.backends.cpu.get_cpu_capability()}"
        return Hardware(device, bfloat16=torch.cpu._is_avx512_bf16_supported(), name=name)
    # These calls all use NVML. If they initialised CUDA here, a forked core could not use the GPU.
    if not (gpus := torch.cuda.device_count()):
        raise SetupError(
            "This is the GPU install, and it finds no NVIDIA GPU. Check nvidia-smi and Docker's --gpus, "
            "or use the CPU install: SPOUT_DEVICE=cpu ./spout"
        )
    from vllm.platforms import current_platform
    from vllm.third_party import pynvml

    pynvml.nvmlInit()
    try:
        driver = pynvml.nvmlSystemGetDriverVersion()
    finally:
        pynvml.nvmlShutdown()
    capability = tuple(current_platform.get_device_capability() or (0, 0))
    name = current_platform.get_device_name()
    return Hardware(device, gpus, capability, name=name, driver=driver, cuda=torch.version.cuda or "")


def check_gpu(gpu: Hardware) -> None:
    """Refuse a host on which vLLM would fail later, and less clearly."""
    if gpu.capability < MINIMUM_CAPABILITY:
        raise SetupError(
            f"The {gpu.name} has compute capability {'.'.join(map(str, gpu.capability))}, and vLLM needs 7.5 or more. "
            "Use a T4 or a later GPU, or choose another with CUDA_VISIBLE_DEVICES."
        )
    needed = MINIMUM_DRIVERS.get(int(gpu.cuda.partition(".")[0] or 0), 0)
    if int(gpu.driver.partition(".")[0]) < needed:
        _use_forward_compatibility(gpu, needed)
    if not any(shutil.which(name) for name in (os.environ.get("CC", ""), "gcc", "clang")):
        raise SetupError("Triton needs a C compiler, and there is none on the PATH. Install it: apt-get install gcc")


def _use_forward_compatibility(gpu: Hardware, needed: int) -> None:
    """NVIDIA's cuda-compat package is a newer libcuda that runs on an older driver, on data-centre GPUs only."""
    problem = f"The NVIDIA driver is {gpu.driver}, and this vLLM's CUDA {gpu.cuda} needs {needed} or later."
    folder = Path(os.environ.get("VLLM_CUDA_COMPATIBILITY_PATH") or "/usr/local/cuda/compat")
    if "GeForce" in gpu.name:
        raise SetupError(f"{problem} Update the driver, or install vLLM's CUDA 12 build: see docs/install.md.")
    if not (folder / "libcuda.so.1").exists():
        package = f"cuda-compat-{gpu.cuda.replace('.', '-')}"
        raise SetupError(f"{problem} Update the driver, or install {package}, as cog.old-driver.yaml does.")
    log.info("The NVIDIA driver is %s, so CUDA %s runs through %s.", gpu.driver, gpu.cuda, folder)
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"  # The linker reads its path only when a program starts.


def cuda_is_started() -> bool:
    """Whether this process has started the driver, after which its forks can't use a GPU.

    `torch.cuda.is_available()` starts it, and torch still says that CUDA is not initialised.
    """
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)


def check_shared_memory(workers: int) -> None:
    """Workers in processes of their own talk to vLLM's core through /dev/shm."""
    if workers > 1 and SHARED_MEMORY.is_dir() and (free := shutil.disk_usage(SHARED_MEMORY).free >> 20) < _QUEUE_MIB:
        raise SetupError(
            f"{workers} workers need at least {_QUEUE_MIB} MiB free in {SHARED_MEMORY}, which has {free}. Give Docker "
            """--shm-size=2g, or use one worker: SPOUT_ENGINE_ARGS='{"tensor_parallel_size": 1}'"""
        )
