"""What a project's handler.py runs: the RunPod worker, with the settings and defaults of its predict.py."""

import argparse
import sys
from typing import Any

from ...request.types import Json
from ..image_user import leave_root
from ..runpod.variables import worker_vllm_settings
from ..runpod.worker import work
from .entry import in_project


def run_worker(predictor: Any, values: Json) -> None:
    """`predictor` is the Predictor class of predict.py, and `values` are its SETTINGS."""
    parser = argparse.ArgumentParser(description="A RunPod worker. Other flags go to its SDK.", allow_abbrev=False)
    parser.add_argument("--stream", action="store_true", help="Take and give what RunPod's worker-vllm does.")
    arguments, for_sdk = parser.parse_known_args()
    with in_project(predictor, values) as (flags, started_in):
        leave_root(worker_vllm_settings(flags), started_in)
        # The simple handler would otherwise use its own repetition penalty, and not the one that predict.py shows.
        sys.exit(work(flags, arguments.stream, for_sdk, route={}))
