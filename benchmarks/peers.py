"""The servers under test: how each starts, and how it is asked."""

import asyncio
import json
import os
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import aiohttp
import psutil

from engine import Settings, SpoutError
from engine.backend.vllm.arguments import engine_arguments
from engine.backend.vllm.compile_cache import CACHES
from engine.backend.vllm.environment import environment
from engine.backend.vllm.hardware import find_hardware
from engine.request.types import Json
from engine.settings import installed_device
from engine.weights.fetch import prepare

_SPECULATIONS = ("off", "auto", "ngram")
BUILT_IN = (
    *("cog", "http", "v1"),
    *(f"{ours}-{speculation}" for ours in ("cog", "v1") for speculation in _SPECULATIONS),
    *("vllm-same", "vllm-ngram", "vllm-tuned", "vllm-default"),
)
# docs/performance.md says how these were chosen.
_VLLM_NGRAM = {"method": "ngram", "prompt_lookup_min": 3, "prompt_lookup_max": 6, "num_speculative_tokens": 3}
_CORE = ("VLLM::Engine", "VLLM::Worker")
Protocol = Literal["cog", "http", "openai"]
_OUR_PROTOCOLS: dict[str, Protocol] = {"cog": "cog", "http": "http", "v1": "openai"}


@dataclass(frozen=True)
class Peer:
    name: str
    protocol: Protocol
    command: list[str] = field(default_factory=list)  # With {port} in it.
    variables: dict[str, str] = field(default_factory=dict)
    url: str = ""  # Set instead of `command` for a server that is already running.
    folder: Path | None = None


def _flags(arguments: Json) -> list[str]:
    flags = []
    for name, value in arguments.items():
        flag = "--" + name.replace("_", "-")
        if value is not False:
            flags.append(flag if value is True else f"{flag}={json.dumps(value) if isinstance(value, dict) else value}")
    return flags


def built_in_peer(kind: str, settings: Settings, name: str = "") -> Peer:
    ours, _, speculation = kind.partition("-")
    if ours in _OUR_PROTOCOLS and speculation:
        return built_in_peer(ours, settings.model_copy(update={"speculation": speculation}), kind)
    device = installed_device()
    checkpoint = prepare(settings, device)
    if protocol := _OUR_PROTOCOLS.get(kind):
        command = [sys.executable, "-m", "engine", "cog" if kind == "cog" else "serve", "--port", "{port}"]
        variables = {"SPOUT_MODEL": str(checkpoint.folder), "SPOUT_ENGINE_ARGS": json.dumps(settings.engine_args)}
        variables["SPOUT_SHUTDOWN_DELAY"] = "0"
        if settings.speculation:
            variables["SPOUT_SPECULATION"] = settings.speculation
        return Peer(name or kind, protocol, command, variables)

    arguments: Json = {"model": checkpoint.folder, **settings.engine_args}
    variables = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    if kind in ("vllm-same", "vllm-ngram"):  # On a CPU these include our worker extension, and so our kernels.
        arguments = engine_arguments(settings, checkpoint, find_hardware(device), metrics=False)
        if "speculative_config" not in settings.engine_args:
            arguments.pop("speculative_config", None)
        variables = environment(settings, device)
        if kind == "vllm-ngram":
            arguments |= {"speculative_config": _VLLM_NGRAM, "per_request_spec_decode_metrics": "summary"}
            arguments |= {"worker_extension_cls": "benchmarks.ngram_worker.Extension"} if device == "cpu" else {}
    elif kind == "vllm-tuned":  # vLLM's own settings, tuned for a CPU without bfloat16.
        arguments |= {"dtype": "float32", "enforce_eager": True, "kv_cache_memory_bytes": 2**30}
        variables |= {
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            "OMP_NUM_THREADS": str(len(os.sched_getaffinity(0))),
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        }
    server = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--host", "127.0.0.1", "--port", "{port}"]
    return Peer(kind, "openai", server + _flags(arguments), variables)


def with_own_caches(peer: Peer, folder: Path) -> Peer:
    """Give the peer its own compile caches, so that it can't reuse what another peer compiled."""
    caches = CACHES | {"TORCHINDUCTOR_CACHE_DIR": "inductor"}
    return replace(peer, variables=peer.variables | {name: str(folder / part) for name, part in caches.items()})


def outside_peer(text: str) -> Peer:
    name, _, target = text.partition("=")
    if target.startswith(("http://", "https://")):
        return Peer(name, "openai", url=target.rstrip("/").removesuffix("/v1"))
    if "{port}" not in target:
        raise SpoutError(f"--peer {text}: give NAME=URL, or NAME=COMMAND with {{port}} in it")
    return Peer(name, "openai", shlex.split(target))


@dataclass
class Running:
    peer: Peer
    session: aiohttp.ClientSession
    launched: float
    port: int
    process: psutil.Process | None = None
    log: str = ""
    model: str = ""

    def family(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)] if self.process else []

    def memory(self) -> float:
        """Proportional set size in GB, which counts a page that processes share only once."""
        total = 0
        for process in self.family():
            with suppress(psutil.NoSuchProcess):
                total += process.memory_full_info().pss
        return total / 1e9

    def cpu_seconds(self) -> tuple[float, float]:
        """Used so far by the front end's processes, and by vLLM's core and workers."""
        front = core = 0.0
        for process in self.family():
            with suppress(psutil.NoSuchProcess):
                used = sum(process.cpu_times()[:2])
                front, core = (front, core + used) if process.name().startswith(_CORE) else (front + used, core)
        return front, core

    async def is_ready(self) -> bool:
        path = {"cog": "/health-check", "http": "/health", "openai": "/health"}[self.peer.protocol]
        with suppress(aiohttp.ClientError):
            async with self.session.get(path) as response:
                return response.status == 200 and (self.peer.protocol != "cog" or "READY" in await response.text())
        return False


@asynccontextmanager
async def launch(peer: Peer) -> AsyncIterator[Running]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    # A connection for each request: servers close idle ones at different times, and a reuse can race with that.
    connector, timeout = aiohttp.TCPConnector(limit=0, force_close=True), aiohttp.ClientTimeout(total=900)
    url = f"{peer.url or f'http://127.0.0.1:{port}'}/"
    async with aiohttp.ClientSession(url, connector=connector, timeout=timeout, read_bufsize=2**22) as session:
        server = Running(peer, session, time.perf_counter(), port)
        if peer.url:
            yield server
            return
        with tempfile.NamedTemporaryFile() as log:
            command = [word.replace("{port}", str(port)) for word in peer.command]
            child = subprocess.Popen(command, env=os.environ | peer.variables, cwd=peer.folder, stdout=log, stderr=log)
            server.process = psutil.Process(child.pid)
            try:
                while not await server.is_ready():
                    if child.poll() is not None or time.perf_counter() - server.launched > 900:
                        raise SpoutError(f"{peer.name} did not start:\n{Path(log.name).read_text()[-3000:]}")
                    await asyncio.sleep(0.1)
                server.log = Path(log.name).read_text(errors="replace")
                yield server
            finally:
                family = server.family() if child.poll() is None else []
                child.terminate()
                for process in psutil.wait_procs(family, timeout=10)[1]:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
