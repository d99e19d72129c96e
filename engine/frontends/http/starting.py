"""Answers probes while the model loads. The engine's loop is busy with that, so the app can't."""

import json
import selectors
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from urllib.parse import urlsplit

from ...request.errors import EngineError
from .errors import error_shape

_IDLE_SECONDS = 5


class _Starting(BaseHTTPRequestHandler):
    timeout = _IDLE_SECONDS

    def answer(self) -> None:
        path = urlsplit(self.path).path
        error = error_shape(path)(EngineError("The model is still loading. Try again shortly."), 503)
        body = b"" if path == "/ping" else json.dumps({"status": "starting"} if path == "/health" else error).encode()
        self.send_response(503 if body else 204)
        if body:
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.send_header("Retry-After", "5")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = do_OPTIONS = answer

    def log_message(self, *_: object) -> None:
        """Probes would flood the log."""


def _answer(connection: socket.socket, address: object) -> None:
    with connection, suppress(OSError, ValueError):
        _Starting(connection, address, None)  # type: ignore[arg-type]  # It never uses its server.
        connection.shutdown(socket.SHUT_WR)
        while connection.recv(2**16):  # Closing with a body unread would reset the connection, and lose the answer.
            pass


@contextmanager
def answering_probes(listener: socket.socket) -> Iterator[None]:
    """/ping gets 204, which RunPod reads as "starting", and all else 503. The listener stays open afterwards."""
    ending, ended = socket.socketpair()

    def accept() -> None:
        with selectors.PollSelector() as selector:
            for source in (listener, ended):
                selector.register(source, selectors.EVENT_READ)
            while all(key.fileobj is listener for key, _ in selector.select()):
                with suppress(OSError, RuntimeError):  # The caller has left, or there are too many callers.
                    threading.Thread(target=_answer, args=listener.accept(), daemon=True).start()

    listener.setblocking(False)
    thread = threading.Thread(target=accept, name="spout-probes", daemon=True)
    with ending, ended:
        thread.start()
        try:
            yield
        finally:
            ending.send(b".")
            thread.join()
