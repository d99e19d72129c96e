"""`spout router`: launches vllm-router with the settings that replicas of `spout serve` need."""

import argparse
import logging
import multiprocessing
import os
import secrets
import signal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from ..request.errors import SetupError
from ..request.types import Json
from ..runtime.processes import die_with_parent
from ..settings import Settings
from .listening import bind, url_of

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
}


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
    if not (key := settings.api_key and settings.api_key.get_secret_value()):
        raise SetupError(
            "Set SPOUT_API_KEY, to the same value as on the replicas. Without a key, any caller or web page "
            "could give the router a replica of its own, and read the prompts."
        )
    with bind(host, port, None) as listener:  # The router would report a port in use only once the replicas are up.
        arguments.host, arguments.port = listener.getsockname()[:2]
        url = url_of(listener)
    # On most routes the router replaces the caller's key with its own, so it has to check the caller's itself.
    arguments.api_key, arguments.api_key_validation_urls = key, [_start_key_check(key)]
    os.environ["NO_PROXY"] = "*"  # A proxy would otherwise be sent the key and the prompts.
    log.info("Routing at %s, once the replicas are ready.", url)
    try:
        launch_router(arguments)
    except (RuntimeError, ValueError) as error:
        raise SetupError(f"vllm-router could not start: {error}") from None
    return 0


def _start_key_check(key: str) -> str:
    """The URL at which the router can check a key. It can go once the router compares a key with its own.

    A replica can't do this, as the router would refuse the right key for ever if it had once found that replica down.
    """

    class KeyCheck(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            sent = self.headers.get("Authorization", "").encode("latin-1")
            self.send_response(200 if secrets.compare_digest(sent, f"Bearer {key}".encode()) else 401)
            self.end_headers()

        def log_message(self, *_: object) -> None:
            """The router logs what it refuses."""

    def serve(parent: int) -> None:
        die_with_parent(parent)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        server.serve_forever()

    with ThreadingHTTPServer(("127.0.0.1", 0), KeyCheck, bind_and_activate=False) as server:
        server.request_queue_size = 4096
        server.server_bind()
        server.server_activate()
        # The router holds the GIL while it runs, so a thread would never answer.
        multiprocessing.get_context("fork").Process(target=serve, args=(os.getpid(),), daemon=True).start()
        return f"http://127.0.0.1:{server.server_port}"
