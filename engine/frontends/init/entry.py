"""What a project's handler.py and serve.py share."""

import inspect
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ...request.errors import SpoutError
from ...request.types import Json
from ..cog.setup import predictor_settings
from ..lifecycle import show_progress


@contextmanager
def in_project(predictor: Any, values: Json) -> Iterator[tuple[Json, str]]:
    """Moves to the folder of predict.py, and yields its settings and the folder that the process started in."""
    started_in, predict = os.getcwd(), inspect.unwrap(predictor.predict)
    os.chdir(Path(predict.__code__.co_filename).parent)  # The paths in SETTINGS are relative to predict.py.
    show_progress()
    try:
        yield predictor_settings(predict, values), started_in
    except SpoutError as error:
        sys.exit(f"spout: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
