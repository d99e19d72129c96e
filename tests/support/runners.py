"""Cog's real server on either of vLLM's model runners, with the network off.

A GPU uses the V2 runner, whose sampler is written in Triton. On a CPU, Triton's interpreter runs those kernels.
"""

import json
import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

from engine.settings import installed_device

from .models import ROOT
from .processes import Server

RUNNERS = ["V1", "V2"]
SITE = ROOT / "tests/support/site"


@contextmanager
def no_network():
    """Variables under which Python's sockets can't reach another host. Any attempt fails the test."""
    with tempfile.NamedTemporaryFile() as calls:
        yield {"TEST_NETWORK_CALLS": calls.name, "PYTHONPATH": f"{ROOT}{os.pathsep}{SITE}"}
        assert Path(calls.name).read_text() == ""


@contextmanager
def cog_on(runner, engine_args=None, **settings):
    with no_network() as variables:
        variables["VLLM_USE_V2_MODEL_RUNNER"] = str(RUNNERS.index(runner))
        engine_args = dict(engine_args or {})
        if runner == "V2" and installed_device() == "cpu":
            variables["TRITON_INTERPRET"] = "1"
            engine_args["worker_extension_cls"] = "tests.support.interpreted.Extension"
        settings["engine_args"] = json.dumps(engine_args)
        with Server("cog", "--port", "0", variables=variables, verbose=True, **settings) as server:
            assert ("Using V2 Model Runner" in server.log) == (runner == "V2")
            yield server
            assert ("Steps overlap." in server.log) == ("TRITON_INTERPRET" in variables)
