"""The standard library's HTTP server, for stand-ins that run inside a test's own process."""

import threading
from contextlib import contextmanager
from http.server import ThreadingHTTPServer


@contextmanager
def running(server):
    with server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def on_loopback(handler):
    """Serves on a free port while the block lasts."""
    return running(ThreadingHTTPServer(("127.0.0.1", 0), handler))
