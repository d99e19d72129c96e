"""Launches vllm-router with the settings that replicas of `spout serve` need, and the proxy's processes before it."""

import argparse
import logging
import multiprocessing
import os
import secrets
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import uvloop

from ...request.errors import SetupError
from ...request.types import Json
from ...runtime.processes import die_with_parent
from ...settings import Settings
from ..lifecycle import EXIT_DELAY_SECONDS
from ..listening import bind, url_of
from . import proxy

log = logging.getLogger("spout")

_DEFAULTS: Json = {
    # A stopping replica must be out of use well within SPOUT_SHUTDOWN_DELAY. The router's own default takes 3 minutes.
    "health_check_interval_secs": 1,
    "health_failure_threshold": 1,
    "health_success_threshold": 1,
    "worker_startup_check_interval": 1,
    # A retry can choose the same dead replica, so the retries must outlast the health check that finds it.
    "retry_max_retries": 6,
    "retry_initial_backoff_ms": 200,
    "retry_backoff_multiplier": 2.0,
    # It counts an answer that breaks its schema as the replica's fault, so one caller could shut every replica off.
    "disable_circuit_breaker": True,
    # By default it cuts an answer after 30 minutes, and starts it again. It takes no value that means "never".
    "request_timeout_secs": 365 * 24 * 3600,
}
_MAX_PROXIES = 4


def route(settings: Settings, host: str, port: int, flags: list[str]) -> int:
    """`flags` are vllm-router's own, and win over Spout's choices."""
    try:
        from vllm_router.launch_router import launch_router
        from vllm_router.router_args import RouterArgs
    except ImportError:
        raise SetupError("`spout router` needs vllm-router. Install cog-spout with its router extra.") from None

    parser = argparse.ArgumentParser(prog="spout router", allow_abbrev=False)
    RouterArgs.add_cli_args(parser)
    # All requests share the system prompt. By default the router would fill one replica before it used the next.
    parser.set_defaults(**_DEFAULTS, balance_abs_threshold=max(1, settings.max_concurrency // 8))
    parser.set_defaults(log_level="info" if settings.verbose else "error")
    # Listed replicas may still be loading. One that is discovered is ready, and waiting for it would hold up the next.
    parser.set_defaults(worker_startup_timeout_secs=30 if "--service-discovery" in flags else 3600)
    arguments = RouterArgs.from_cli_args(parser.parse_args(flags))
    if not arguments.worker_urls and not arguments.service_discovery:
        raise SetupError("Name the replicas with --worker-urls URL URL, or find them with --service-discovery.")
    key, private_key = settings.api_key and settings.api_key.get_secret_value(), secrets.token_hex(32)
    listener = bind(host, port, None if key else "Set SPOUT_API_KEY to ask for a key.")
    # The router binds its port only once the replicas are up, so this keeps it from being given out meanwhile.
    with listener, socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        arguments.host, arguments.port = reserved.getsockname()
        url = url_of(listener)
        arguments.api_key, arguments.api_key_validation_urls = key, [url + proxy.KEY_CHECK]
        # Keeps the key and the prompts from going to HTTP_PROXY. For the router, `*` covers names but not addresses.
        os.environ["NO_PROXY"] = "*,0.0.0.0/0,::/0"
        with _proxies(listener, url_of(reserved), private_key, settings):
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's handler can't run while the router waits.
            log.info("Routing at %s, once the replicas are ready.", url)
            try:
                launch_router(arguments)
            except (RuntimeError, ValueError) as error:
                raise SetupError(f"vllm-router could not start: {error}") from None
    return 0


@contextmanager
def _proxies(listener: socket.socket, router: str, private_key: str, settings: Settings) -> Iterator[None]:
    """They take the listener over. The router holds the GIL while it runs, so a thread would never answer."""

    def serve(parent: int) -> None:
        die_with_parent(parent)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # uvicorn raises it again once it has stopped.
        uvloop.run(proxy.serve(shared, router, private_key, settings))

    count = min(max(len(os.sched_getaffinity(0)) // 2, 1), _MAX_PROXIES)
    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=serve, args=(os.getpid(),)) for _ in range(count)]
    with listener, listener.dup() as shared:  # A fork closes the listener itself.
        for process in processes:
            process.start()
    try:
        yield
    finally:
        for process in processes:
            process.terminate()
        for process in processes:
            process.join(EXIT_DELAY_SECONDS)
            process.kill()
