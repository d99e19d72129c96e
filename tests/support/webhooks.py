"""A receiver for Cog's webhooks."""

import json
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler

from .loopback import on_loopback


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def webhooks():
    """Its URL, and the list of the bodies that it has been sent."""
    with on_loopback(Handler) as server:
        server.received = []
        yield f"http://127.0.0.1:{server.server_port}", server.received
