"""Hides vLLM's log, but keeps it for explaining a failure."""

import logging
import os
import re
import sys
import tempfile
import threading
import warnings
from pathlib import Path

_EXCEPTION = re.compile(r"^(?:ERROR .*?\] )?(?:[\w.]+\.)?(\w*(?:Error|Exception): .+)", re.MULTILINE)


class EngineLog:
    """Collects the log of vLLM's processes in an unlinked file. With `verbose` it is shown as well."""

    def __init__(self, verbose: bool) -> None:
        self._file = tempfile.TemporaryFile("a+", buffering=1, encoding="utf-8", errors="replace")  # noqa: SIM115
        # Other processes can open the file by this path, and it still disappears when this process exits.
        self.path = f"/proc/{os.getpid()}/fd/{self._file.fileno()}"
        self._handler = logging.StreamHandler(sys.stderr if verbose else self._file)
        route_logs(self._handler)
        self._closing = threading.Event()
        self._follower = threading.Thread(target=self._follow, name="spout-log", daemon=True) if verbose else None
        if self._follower:
            self._follower.start()
        else:
            warnings.filterwarnings("ignore", module=r"(vllm|torch|transformers)\b")
            for name in ("torch._library.triton", "torch.utils.cpp_extension"):
                logging.getLogger(name).setLevel(logging.ERROR)

    def text(self) -> str:
        return "" if self._file.closed else Path(self.path).read_text("utf-8", "replace")

    def first_error(self) -> str | None:
        """The first exception after the first error, as later ones only report that something failed."""
        text = self.text()
        found = _EXCEPTION.search(text, max(0, text.find("\nERROR ")))
        return found[1][:600] if found else None

    def silence(self) -> None:
        """Stop collecting the client's log, which would grow with every bad request."""
        if not self._follower:
            self._handler.setLevel(logging.CRITICAL + 1)

    def close(self) -> None:
        """Nothing more is shown after this, so that Spout's own message can be the last line."""
        self._handler.setLevel(logging.CRITICAL + 1)
        self._closing.set()
        if self._follower:
            self._follower.join()
        self._file.close()

    def _follow(self) -> None:
        with open(self.path, "rb") as log, open(2, "wb", buffering=0, closefd=False) as stderr:
            while not self._closing.wait(0.05):
                stderr.write(log.read())
            stderr.write(log.read())


def route_logs(handler: logging.Handler) -> None:
    handler.setFormatter(logging.Formatter("%(levelname)s %(asctime)s [%(name)s] %(message)s"))
    for name, level in (("vllm", logging.INFO), ("transformers", logging.WARNING)):
        logger = logging.getLogger(name)
        logger.handlers = [handler]
        logger.propagate = False
        logger.setLevel(level)
