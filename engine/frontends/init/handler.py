"""What a project's handler.py runs: the RunPod worker, with the settings and defaults of its predict.py."""

import argparse
import inspect
import os
import sys
from pathlib import Path
from typing import Any

from ...request.errors import SpoutError
from ...request.fields import Request
from ...request.types import Json
from ...settings import Settings
from ..cog.setup import edited_defaults
from ..image_user import leave_root
from ..lifecycle import show_progress
from ..runpod.variables import worker_vllm_settings
from ..runpod.worker import work


def run_worker(predictor: Any, values: Json) -> None:
    """As on Cog, `SPOUT_` variables come first, then `values`, and then the defaults of the inputs of `predict`."""
    parser = argparse.ArgumentParser(description="A RunPod worker. Other flags go to its SDK.", allow_abbrev=False)
    parser.add_argument("--stream", action="store_true", help="Take and give what RunPod's worker-vllm does.")
    arguments, for_sdk = parser.parse_known_args()
    started_in = os.getcwd()
    os.chdir(Path(inspect.unwrap(predictor.predict).__code__.co_filename).parent)  # The project's paths are relative.
    show_progress()
    # The simple handler has a penalty of its own, which is not the one that predict.py shows.
    defaults = {"repetition_penalty": Request.model_fields["repetition_penalty"].default}
    try:
        own, variables = Settings(**values), Settings()
        defaults |= edited_defaults(inspect.unwrap(predictor.predict)) | own.defaults | variables.defaults
        flags = own.model_dump(exclude_unset=True) | variables.model_dump(exclude_unset=True) | {"defaults": defaults}
        leave_root(worker_vllm_settings(flags), started_in)
        sys.exit(work(flags, arguments.stream, for_sdk))
    except SpoutError as error:
        sys.exit(f"spout: {error}")
