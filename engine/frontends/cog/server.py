"""`spout cog`: Cog's own server as a child process, with the exit status and grace period that it lacks."""

import http.client
import json
import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from ...request.defaults import DEFAULTABLE
from ...request.errors import EngineError, SetupError
from ...request.fields import ALIASES
from ...request.types import Json
from ...runtime.processes import die_with_parent
from ...settings import Settings
from ..lifecycle import EXIT_DELAY_SECONDS, stop_requested
from ..listening import bind, url_of
from .package import import_path
from .schema import max_concurrency, openapi_schema

log = logging.getLogger("spout")

_SCHEMA = ".cog/openapi_schema.json"


def _project() -> Path:
    for folder in (Path.cwd(), Path(__file__).parents[3]):
        if (folder / "predict.py").is_file():
            return folder
    raise SetupError("There is no predict.py here. Write a project with `spout init`, and run this in it.")


def serve_cog(flags: Json, host: str, port: int) -> int:
    settings = Settings(**flags)
    if settings.api_key:
        log.warning("Warning: SPOUT_API_KEY protects `spout serve` only. Cog's server takes no key.")
    with _with_schema(_project()) as folder, tempfile.TemporaryDirectory(prefix="spout-") as links:
        return _run_server(folder, settings, flags, host, port, import_path(Path(links)))


@contextmanager
def _with_schema(project: Path) -> Iterator[Path]:
    """The folder to run Cog's server in. It reads its schema from there and from nowhere else."""
    schema = json.dumps(openapi_schema(project / "predict.py"))
    with ExitStack() as stack:
        folder = project
        if not all(
            os.access(path, os.W_OK) for path in (project, project / ".cog", project / _SCHEMA) if path.exists()
        ):
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="spout-")))
            for entry in project.iterdir():
                if entry.name != ".cog":
                    (folder / entry.name).symlink_to(entry)
        (folder / ".cog").mkdir(exist_ok=True)
        (folder / _SCHEMA).write_text(schema)
        yield folder


def _run_server(folder: Path, settings: Settings, flags: Json, host: str, port: int, package: Path) -> int:
    with bind(host, port, "Cog's server takes no key.") as listener:
        url, (address, port) = url_of(listener), listener.getsockname()[:2]

    # The server runs in the project's folder, where a path relative to the current folder wouldn't be found.
    for name in ("model", "base_model", "template", "cache_dir"):
        if (value := getattr(settings, name)) and (name == "cache_dir" or Path(value).exists()):
            flags[name] = Path(value).expanduser().absolute()
    if settings.draft_model and Path(settings.draft_model).exists():
        flags["speculation"] = os.path.abspath(settings.draft_model)
    if settings.loras:
        folders = {name: os.path.abspath(source) for name, source in settings.loras.items() if Path(source).exists()}
        flags["loras"] = json.dumps(settings.loras | folders)
    environment = {"COG_LOG_LEVEL": "info" if settings.verbose else "error", "LOG_FORMAT": "console"}
    environment["PYTHONWARNINGS"] = "ignore::DeprecationWarning"  # Cog warns that BasePredictor is deprecated.
    environment |= ({} if sys.stderr.isatty() else {"NO_COLOR": "1"}) | os.environ
    environment |= {f"SPOUT_{name.upper()}": str(value) for name, value in flags.items()}
    if "defaults" in flags:  # A variable such as SPOUT_TOP_K is already merged in, and would override its flag.
        environment |= {f"SPOUT_{name.upper()}": "" for name in [*DEFAULTABLE, *ALIASES]}
        environment["SPOUT_DEFAULTS"] = json.dumps(settings.defaults)
    declared = None if "max_concurrency" in settings.model_fields_set else max_concurrency(folder / "predict.py")
    environment |= {
        "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(package)])),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}",  # Cog starts `python`.
        "PORT": str(port),
        "COG_PREDICT_TYPE_STUB": "predict.py:Predictor",
        "COG_MAX_CONCURRENCY": str(declared or settings.max_concurrency),
    }
    stopping = stop_requested()
    log.info("Starting Cog's server for %s.", settings.model or "predict.py")
    server = subprocess.Popen(
        [sys.executable, "-m", "cog.server.http", "--host", f"[{address}]" if ":" in address else address],
        cwd=folder,
        env=environment,
        start_new_session=True,
        preexec_fn=partial(die_with_parent, os.getpid()),
    )
    try:
        _supervise(server, url, stopping)
    finally:
        server.terminate()
        with suppress(subprocess.TimeoutExpired):
            server.wait(settings.shutdown_grace)
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()
    return 0


def _supervise(server: subprocess.Popen[bytes], url: str, stopping: threading.Event) -> None:
    ready = False
    while not stopping.wait(1 if ready else 0.1):
        if server.poll() is not None:
            raise EngineError(f"Cog's server exited with status {server.returncode}.")
        health = _health(url)
        status = health.get("status")
        if status == "SETUP_FAILED":
            logs = health.get("setup", {}).get("logs", "")
            raise SetupError(logs.rpartition("SetupError: ")[2].strip() or "Cog's set-up failed.")
        # A health check that only timed out is UNHEALTHY too. Stopping for that would end a busy but working engine.
        if status == "DEFUNCT" or (status == "UNHEALTHY" and "EngineError" in health.get("user_healthcheck_error", "")):
            stopping.wait(EXIT_DELAY_SECONDS)
            raise EngineError(health.get("user_healthcheck_error", "Cog's worker died.").rpartition("EngineError: ")[2])
        if status in ("READY", "BUSY") and not ready:
            ready = True
            log.info("Ready at %s/predictions", url)


def _health(url: str) -> Json:
    try:
        with closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=10)) as connection:
            connection.request("GET", "/health-check")
            return dict(json.load(connection.getresponse()))
    except (OSError, ValueError, http.client.HTTPException):
        return {}
