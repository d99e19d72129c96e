"""What a project's serve.py runs: `spout serve`, with the settings and defaults of its predict.py."""

import argparse
import os
import signal
import sys
from typing import Any

from ...core import Engine
from ...node import follow_head
from ...request.errors import SetupError
from ...request.types import Json
from ...settings import Settings
from ..http.server import serve
from ..image_user import leave_root
from .entry import in_project


def run_server(predictor: Any, values: Json) -> None:
    """`predictor` is the Predictor class of predict.py, and `values` are its SETTINGS."""
    parser = argparse.ArgumentParser(description="`spout serve` for this project. SPOUT_ variables change settings.")
    parser.add_argument("--host", default="127.0.0.1", help="The address to listen on (default: 127.0.0.1).")
    parser.add_argument(
        "--port", type=int, default=os.environ.get("PORT") or 8000, help="The port (default: PORT, or else 8000)."
    )
    arguments = parser.parse_args()
    with in_project(predictor, values) as (flags, started_in):
        _check_health_port(arguments.port)
        settings = Settings(**flags)
        leave_root(settings, started_in)
        if settings.node_rank:
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
            follow_head(settings)
        else:
            sys.exit(serve(Engine, settings, arguments.host, arguments.port))


def _check_health_port(port: int) -> None:
    """RunPod would poll a port where nothing listens, and bill for the worker until it gave up."""
    if (health := os.environ.get("PORT_HEALTH")) and health != str(port):
        raise SetupError(f"PORT_HEALTH is {health}, but /ping is on the server's own port. Set it to {port}.")
