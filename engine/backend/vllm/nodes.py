"""The nodes of vLLM's own multi-node mode: their addresses, and checks that they agree and live."""

import json
import multiprocessing
import os
import socket
import sys
import threading
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any

import psutil

from ...request.errors import SetupError
from ...request.hosts import is_loopback
from ...request.types import Json
from ...settings import Settings
from ...weights.fetch import Prepared
from ...weights.identity import identify

_MASTER_PORT = 29501  # vLLM's default.
_BEAT_SECONDS, _SILENCE = 1, timedelta(minutes=2)
# Workers inherit this from their node's Spout.
_DEPLOYMENT = "NODE_DEPLOYMENT_OF_SPOUT"
# If these differed between nodes, the workers would hang or give wrong text.
_SHARED = (
    *("quantization", "max_model_len", "max_num_seqs", "hf_overrides", "max_lora_rank", "max_loras"),
    *("tensor_parallel_size", "pipeline_parallel_size", "kv_cache_dtype", "block_size"),
)


def has_nodes(arguments: Json) -> bool:
    return bool(arguments.get("nnodes", 1) != 1)


def head_address(arguments: Json) -> tuple[str, int]:
    if not (host := arguments.get("master_addr")):
        raise SetupError("SPOUT_ENGINE_ARGS: nnodes needs master_addr, the first node's address")
    return host, arguments.get("master_port", _MASTER_PORT)


def network_variables(arguments: Json) -> dict[str, str]:
    """The address and the interface that lead to the head. vLLM would take the default route's, and gloo loopback."""
    host, port = head_address(arguments)
    try:
        family, kind, _, _, head = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(head)  # This only looks the route up, and sends nothing.
            own = probe.getsockname()[0]
    except (OSError, TypeError, UnicodeError) as error:
        raise SetupError(f"SPOUT_ENGINE_ARGS: there is no route to master_addr, {host}: {error}") from None
    # Debian and Ubuntu give a machine's own name a loopback address, which no other node could reach.
    if is_loopback(own) and not is_loopback(host) and "VLLM_HOST_IP" not in os.environ:
        raise SetupError(
            f"SPOUT_ENGINE_ARGS: master_addr, {host}, leads to loopback here. Give the first node's IP address."
        )
    interfaces = (name for name, entries in psutil.net_if_addrs().items() if own in (one.address for one in entries))
    return {"VLLM_HOST_IP": own, "GLOO_SOCKET_IFNAME": next(interfaces, "lo")}


def tell_workers(settings: Settings, prepared: Prepared, arguments: Json) -> None:
    """Call before this node's workers start, so that the head can ask them what they run."""
    parts = {name: digest for name, digest in identify(settings, prepared).items() if name not in ("model", "template")}
    os.environ[_DEPLOYMENT] = json.dumps(parts | {name: arguments.get(name) for name in _SHARED})


def deployment_of(worker: Any) -> Json | None:
    """None on a node that `vllm serve --headless` runs."""
    if _DEPLOYMENT not in os.environ:
        return None
    config = worker.vllm_config  # Unless they are set, vLLM chooses these two by each node's kind of GPU.
    chosen = {
        "dtype": str(config.model_config.dtype),
        "max_num_batched_tokens": config.scheduler_config.max_num_batched_tokens,
    }
    return chosen | dict(json.loads(os.environ[_DEPLOYMENT]))


def check_agreement(deployments: list[Json | None], nodes: int) -> None:
    """`deployments` are the workers', by rank."""
    head = deployments[0] or {}
    for rank, other in enumerate(deployments):
        if other and (names := [name for name in head | other if head.get(name) != other.get(name)]):
            raise SetupError(
                f"Node {rank * nodes // len(deployments)} differs from the first in its {', '.join(names)}. "
                "Give every node the same model and settings."
            )


def start_heartbeat(worker: Any) -> None:
    """End this worker when its parent or another worker has gone. An idle vLLM would go on, and say it was healthy."""
    import torch

    group = torch.distributed.new_group(backend="gloo", timeout=_SILENCE)
    parent = multiprocessing.parent_process()

    def beat() -> None:
        with suppress(RuntimeError, ValueError):
            while not parent or parent.is_alive():
                torch.distributed.all_reduce(torch.zeros(1, device="cpu"), group=group)
                time.sleep(_BEAT_SECONDS)
        time.sleep(2 * _BEAT_SECONDS)  # In an orderly stop, this worker is ended meanwhile.
        print("\nERROR [spout] ConnectionError: a worker on another node has gone", file=sys.stderr, flush=True)
        os._exit(1)

    threading.Thread(target=beat, name="spout-heartbeat", daemon=True).start()
