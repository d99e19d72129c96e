"""A node other than the first. It runs only vLLM's workers, which the first node's core drives."""

import logging
import multiprocessing
import socket
import threading
import time
from concurrent.futures import Future
from contextlib import closing, suppress
from importlib import import_module
from typing import Any

from ...request.errors import EngineError, SetupError, SpoutError
from ...runtime.processes import fatal_signal, kill_with_descendants
from ...settings import Settings, installed_device
from ...weights.fetch import prepare
from .arguments import engine_arguments
from .compile_cache import reuse_compiled
from .environment import apply_environment
from .hardware import check_gpu, check_shared_memory, find_hardware
from .logs import EngineLog
from .nodes import has_nodes, head_address, tell_workers
from .startup import configure, import_vllm

log = logging.getLogger("spout")

_POLL_SECONDS = 0.5
# A head whose machine is lost closes no connection. With these, Linux gives up on it within a minute.
_KEEP_ALIVE = {socket.TCP_KEEPIDLE: 30, socket.TCP_KEEPINTVL: 5, socket.TCP_KEEPCNT: 5}


def follow_head(settings: Settings) -> None:
    """Returns once the head has stopped, and raises if a worker here fails first."""
    if not has_nodes(settings.engine_args):
        raise SetupError("SPOUT_NODE_RANK needs nnodes and master_addr in SPOUT_ENGINE_ARGS, as on the first node.")
    device = installed_device()
    apply_environment(settings, device)
    with closing(EngineLog(settings.verbose)):
        if device == "gpu":
            check_gpu(find_hardware(device))
        reuse_compiled(settings.hub_cache)
        prepared = prepare(settings, device)
        import_vllm(device)
        import_module(".patches.act_order", __package__)  # It has to be registered before vLLM is configured.
        arguments = engine_arguments(settings, prepared, find_hardware(device), metrics=False)
        tell_workers(settings, prepared, arguments)
        try:
            config = configure(arguments | {"node_rank": settings.node_rank})
        except SpoutError:
            raise
        except Exception as error:
            raise SetupError(f"vLLM refuses these settings: {str(error).partition('[type=')[0]}") from None
        if not config.parallel_config.node_rank_within_dp:
            raise SetupError("SPOUT_NODE_RANK can't begin a data-parallel rank. Use replicas behind `spout router`.")
        check_shared_memory(config.parallel_config.world_size)
        with _connect(head_address(arguments)) as head:
            _run_workers(config, head)


def _connect(address: tuple[str, int]) -> socket.socket:
    """A connection to the head's rendezvous, which lasts as long as its engine. Any node may start first."""
    log.info("Waiting for the first node, at %s:%d.", *address)
    while True:
        with suppress(OSError):
            head = socket.create_connection(address, 5)
            break
        time.sleep(_POLL_SECONDS)
    head.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _KEEP_ALIVE.items():
        head.setsockopt(socket.IPPROTO_TCP, option, value)
    head.setblocking(False)
    return head


def _has_closed(head: socket.socket) -> bool:
    try:
        return not head.recv(1)
    except OSError as error:
        return not isinstance(error, BlockingIOError)


def _run_workers(config: Any, head: socket.socket) -> None:
    """vLLM's workers would wait for ever for a head that has gone, and keep their GPUs."""
    from vllm.v1.executor.multiproc_executor import MultiprocExecutor

    executor: Future[Any] = Future()

    def start() -> None:
        try:
            executor.set_result(MultiprocExecutor(config, monitor_workers=False))
            log.info("Joined the first node, as node %d.", config.parallel_config.node_rank)
        except Exception as error:
            executor.set_exception(error)

    threading.Thread(target=start, name="spout-workers", daemon=True).start()
    workers: set[Any] = set()
    try:
        while not _has_closed(head):
            workers.update(multiprocessing.active_children())
            if (executor.done() and executor.exception()) or not all(worker.is_alive() for worker in workers):
                raise EngineError(f"A worker on this node failed: {fatal_signal(workers) or 'its error is above.'}")
            time.sleep(_POLL_SECONDS)
        log.info("The first node has stopped.")
    finally:
        kill_with_descendants(multiprocessing.active_children())
