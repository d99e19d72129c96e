"""The environment variables that vLLM, torch and their compilers read."""

import os
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from ...request.types import Json
from ...settings import Device, Settings
from ...weights.hub import configure_hub
from .cgroup import usable_cores
from .compile_cache import cache_variables
from .nodes import has_nodes, network_variables

PARALLEL_SIZES = ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size")
_SOCKET_FOLDER = "VLLM_RPC_BASE_PATH"


def spans_hosts(arguments: Json) -> bool:
    """Whether these engine arguments can put some of vLLM's processes on other hosts."""
    backends = {str(arguments.get(name)) for name in ("distributed_executor_backend", "data_parallel_backend")}
    return has_nodes(arguments) or "ray" in backends or "data_parallel_address" in arguments


def environment(settings: Settings, device: Device) -> dict[str, str]:
    """Defaults for variables that vLLM and torch read when they are imported."""
    arguments = settings.engine_args
    variables = {"VLLM_NO_USAGE_STATS": "1", "VLLM_CONFIGURE_LOGGING": "0"}
    if has_nodes(arguments):
        variables |= network_variables(arguments)
    elif not spans_hosts(arguments):
        variables["VLLM_HOST_IP"] = "127.0.0.1"
    variables |= cache_variables(settings.hub_cache)
    if device == "gpu":
        # FlashInfer's sampler needs nvcc at the first start, and skips seeded requests, which all of Spout's are.
        variables["VLLM_USE_FLASHINFER_SAMPLER"] = "0"
        # Reuse an earlier start's memory profile. Only on one host can `patches/compile_key.py` make its key safe.
        variables["VLLM_ENABLE_STARTUP_PLAN"] = str(int(not spans_hosts(arguments)))
    else:
        workers = 1
        for name in PARALLEL_SIZES:
            workers *= size if isinstance(size := arguments.get(name), int) and size > 0 else 1
        if isinstance(nodes := arguments.get("nnodes"), int) and nodes > 0:
            workers = max(1, workers // nodes)
        variables |= {
            # By default, vLLM reserves one core for its front end, and runs even a single worker in a separate process.
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            "OMP_NUM_THREADS": str(max(1, usable_cores() // workers)),
            # By default, OpenMP threads spin-wait so long that any other load on the machine nearly stalls the model.
            "GOMP_SPINCOUNT": "5000",
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        }
    return variables


def apply_environment(settings: Settings, device: Device) -> None:
    """Call before importing vLLM. A variable that is already set keeps its value."""
    configure_hub()
    for name, value in environment(settings, device).items():
        os.environ.setdefault(name, value)
    # vLLM runs ninja, which pip puts in a folder that is not on the PATH of a Cog image or of an inactive venv.
    path, scripts = os.get_exec_path(), sysconfig.get_path("scripts")
    if scripts not in path:
        os.environ["PATH"] = os.pathsep.join([*path, scripts])


@contextmanager
def temporary_sockets(arguments: Json) -> Iterator[None]:
    """Give vLLM a private folder for its sockets while it starts. Connected sockets outlive the folder.

    vLLM never removes them, and fails where TMPDIR makes their path longer than the 107 bytes that Linux allows.
    """
    if _SOCKET_FOLDER in os.environ or spans_hosts(arguments):
        yield
        return
    with tempfile.TemporaryDirectory(prefix="spout-") as folder:
        descriptor = os.open(folder, os.O_PATH)
        os.environ[_SOCKET_FOLDER] = f"/proc/{os.getpid()}/fd/{descriptor}"
        try:
            yield
        finally:
            del os.environ[_SOCKET_FOLDER]
            os.close(descriptor)
