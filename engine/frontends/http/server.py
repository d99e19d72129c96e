"""`spout serve`: runs the HTTP app until a signal, or until the engine fails."""

import logging
import os
import signal
import time
from concurrent.futures import wait
from contextlib import ExitStack
from importlib import import_module

from ...core import MakeEngine
from ...request.errors import EngineError
from ...settings import Settings
from ..lifecycle import EXIT_DELAY_SECONDS, SHUTTING_DOWN, stop_requested
from ..listening import IDLE_SECONDS, bind, is_on_loopback, url_of, with_copies
from .starting import answering_probes

log = logging.getLogger("spout")


def _import_server() -> None:
    for name in ("uvicorn.protocols.http.auto", ".app"):
        import_module(name, __package__)


def serve(make_engine: MakeEngine, settings: Settings, host: str, port: int) -> int:
    if os.getpid() == 1:  # A container's first process ignores a signal that it has no handler for, even as it loads.
        signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))
    listener = bind(host, port, None if settings.api_key else "Set SPOUT_API_KEY to ask for a key.")
    with listener, ExitStack() as running:
        with answering_probes(listener):
            engine = running.enter_context(make_engine(settings, metrics=True, while_loading=_import_server))
            import uvicorn

            from .app import create_app

            app = create_app(engine, is_on_loopback(listener))
        level = "info" if settings.verbose else "error"
        config = uvicorn.Config(app, log_level=level, lifespan="off", ws="none", timeout_keep_alive=IDLE_SECONDS)
        server = uvicorn.Server(config)
        stopping = stop_requested()
        serving = engine.submit(server.serve(with_copies(listener)))
        for ending in (serving, engine.failure):
            ending.add_done_callback(lambda _: stopping.set())
        log.info("Ready at %s", url_of(listener))

        stopping.wait()
        app.state.stopping, deadline = True, time.monotonic() + settings.shutdown_grace
        if engine.failure.done():
            wait([serving], EXIT_DELAY_SECONDS)
        elif app.state.probed and stopping.signal == signal.SIGTERM:
            # A load balancer sends requests until it has seen the health check fail, and they must not be refused.
            wait([serving], min(settings.shutdown_delay, settings.shutdown_grace))
        server.should_exit = True
        if not wait([serving], EXIT_DELAY_SECONDS if engine.failure.done() else deadline - time.monotonic()).done:
            engine.halt(SHUTTING_DOWN)
            wait([serving], EXIT_DELAY_SECONDS)
        else:
            serving.result()
            # A prediction of Replicate's API runs on without a connection, and its webhook comes after it.
            while (engine.active_requests or app.state.sends_webhooks()) and time.monotonic() < deadline:
                time.sleep(0.05)
            if engine.active_requests:
                engine.halt(SHUTTING_DOWN)
                time.sleep(EXIT_DELAY_SECONDS)
        if engine.failure.done():
            raise EngineError(engine.failure.result())
    return 0
