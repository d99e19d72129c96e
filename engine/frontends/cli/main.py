"""Parses the command line, runs a command, and turns errors into one line."""

import argparse
import os
import re
import signal
import sys
from collections.abc import Iterable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from ...core import Engine, MakeEngine
from ...request.defaults import DEFAULTABLE, JSON_FIELDS, STRING_LISTS, from_text
from ...request.errors import RequestError, SpoutError
from ...request.fields import ALIASES, Request
from ...request.types import Json
from ...settings import Settings
from ..image_user import leave_root
from ..lifecycle import show_progress
from ..terminal.printer import notify
from ..terminal.reading import join_stdin, noting_unread_stdin, read_json, read_stdin
from . import tuning
from .connect import OpenEngine, open_engine
from .version import describe_versions

_DEPLOYING = ("cog", "serve", "runpod", "init")
_ROUTERS_SETTINGS = ("api_key", "cors_origins", "public_hosts", "max_concurrency", "verbose")


class _ShowVersions(argparse.Action):
    """argparse's own action would need the text on every run, and would join its lines."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print(describe_versions())
        parser.exit()


def _add_flags(parser: argparse.ArgumentParser, title: str, model: Any, names: Iterable[str]) -> None:
    group = parser.add_argument_group(title)
    for name in names:
        field = model.model_fields[name]
        options: Json = {
            "metavar": "JSON" if name in ("engine_args", "loras", "defaults") else name.split("_")[-1].upper()
        }
        if field.annotation in (bool, bool | None):
            options = {"action": argparse.BooleanOptionalAction}
        elif name in STRING_LISTS:
            options = {"action": "append", "metavar": "TEXT"}
        default = f" (default: {field.default})" if field.default else ""
        flags = [_flag(name)]
        if name == "images":
            flags, options["metavar"] = [*flags, "--image"], "FILE"
        elif name in JSON_FIELDS:
            options["metavar"] = "JSON|@FILE"
        group.add_argument(*flags, help=field.description + default, **options)
    if model is Request:
        for alias, name in ALIASES.items():
            group.add_argument(_flag(alias), metavar="VALUE", help=f"Another name for {_flag(name)}.")


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="spout",
        description="Stream text from an open LLM, on vLLM.",
        epilog="In a checkout there are also ./spout test and ./spout bench.",
    )
    parser.add_argument("--version", action=_ShowVersions, nargs=0, help="Print Spout's version and vLLM's.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    jobs = {
        "run": "Stream one answer to stdout.",
        "chat": "Talk to the model in the terminal.",
        "cog": "Run Cog's prediction server over predict.py, without Docker.",
        "serve": "Serve /generate/ and OpenAI's routes over HTTP.",
        "router": "Put vllm-router before replicas, named by --worker-urls. Its other flags are passed on too.",
        "runpod": "Be a RunPod serverless worker. Flags that begin --rp_, and --test_input, go to RunPod's SDK.",
        "init": "Write a Cog project of your own for a model, with these settings and defaults.",
        "fetch": "Download and prepare the weights, and print their folder.",
        "quantize": "Write a 4-bit AWQ checkpoint from a model or an adapter, and check it.",
        "compare": "Show how far one model's answers are from another's, and how each does against references.",
        "check": "Start the engine, test each feature on this device, and write a report.",
    }
    sub = {name: commands.add_parser(name, help=job, description=job, allow_abbrev=False) for name, job in jobs.items()}
    sub["run"].add_argument("text", nargs="?", metavar="PROMPT", help="The prompt, or - to read it from stdin.")
    sub["run"].add_argument("stdin", nargs="?", choices=["-"], metavar="-", help="Add stdin to the prompt.")
    sub["run"].add_argument("--json", action="store_true", help="Print each chunk as a line of JSON.")
    sub["run"].add_argument(
        "--batch", metavar="FILE", help="JSON, CSV or Parquet rows, or - for stdin. --prompt can name {columns}."
    )
    sub["run"].add_argument("--output", metavar="FILE", help="A batch's results: JSON Lines, or .csv. It can resume.")
    sub["chat"].add_argument("--history", metavar="FILE", help="Keep what you type in this file, for later chats.")
    sub["init"].add_argument("folder", metavar="DIR", help="The project's folder.")
    sub["init"].add_argument("--runpod", action="store_true", help="Also write a RunPod handler and Dockerfile.")
    sub["init"].add_argument("--serve", action="store_true", help="Also write a Dockerfile and a Kubernetes manifest.")
    sub["init"].add_argument("--force", action="store_true", help="Overwrite files that are already there.")
    sub["init"].add_argument("--upgrade", action="store_true", help="Move a project to this Spout, and keep its edits.")
    sub["init"].add_argument(
        "--refresh", action="store_true", help="Copy --model or --loras into a project again, and keep its edits."
    )
    sub["check"].add_argument(
        "--output", default="spout-check.json", metavar="FILE", help="The JSON report (default: spout-check.json)."
    )
    tuning.add_arguments(sub["quantize"], sub["compare"])
    sub["runpod"].add_argument("--stream", action="store_true", help="Take and give what RunPod's worker-vllm does.")
    for name, port in (("cog", 5000), ("serve", 8000), ("router", 8000)):
        sub[name].add_argument("--host", default="127.0.0.1", help="The address to listen on (default: 127.0.0.1).")
        sub[name].add_argument("--port", type=int, default=port, help=f"The port to listen on (default: {port}).")
    _add_flags(sub["run"], "request", Request, Request.model_fields)
    _add_flags(sub["chat"], "request", Request, [name for name in Request.model_fields if name != "prompt"])
    for name in _DEPLOYING:
        _add_flags(sub[name], "defaults for requests (also SPOUT_ variables)", Request, DEFAULTABLE)
    for name, command in sub.items():
        settings = _ROUTERS_SETTINGS if name == "router" else Settings.model_fields
        _add_flags(command, "settings (also SPOUT_ variables)", Settings, settings)
    return parser


def _given(arguments: argparse.Namespace, names: Any) -> Json:
    return {name: value for name in names if (value := getattr(arguments, name, None)) is not None}


def _request_fields(arguments: argparse.Namespace) -> Json:
    fields = _given(arguments, [*Request.model_fields, *ALIASES])
    for name, value in fields.items():
        if name in JSON_FIELDS:
            fields[name] = read_json(value[1:], name) if value[:1] == "@" else from_text(name, value)
        elif name in STRING_LISTS and name != "stop":
            fields[name] = [string for text in value for string in from_text(name, text)]
    if "images" in fields:
        fields["images"] = list(map(_image_source, fields["images"]))
    return fields


def _image_source(text: str) -> str | Path:
    """A missing file is reported now, and not after the wait for the engine."""
    if re.match(r"data:|https?://", text, re.IGNORECASE):
        return text
    if not os.path.exists(path := Path(text).expanduser()):
        raise RequestError("images", f"there is no file {text}")
    return path


def _dispatch(arguments: argparse.Namespace, passed_on: list[str], make_engine: MakeEngine) -> int:
    """Each command is imported only when it runs, which keeps `--help` instant."""
    flags = _given(arguments, Settings.model_fields)
    if flags.get("url") and arguments.command not in ("run", "chat"):
        raise RequestError("url", f"is only for `spout run` and `spout chat`, not `spout {arguments.command}`")
    if arguments.command in _DEPLOYING and (defaults := _request_fields(arguments)):
        flags["defaults"] = Settings(defaults=flags.get("defaults"), **defaults).defaults
    if arguments.command == "init":
        from ..init import init

        options = [name for name in ("runpod", "serve", "force", "upgrade", "refresh") if getattr(arguments, name)]
        return init(flags, arguments.folder, **dict.fromkeys(options, True))
    if arguments.command == "runpod":
        from ..runpod.variables import worker_vllm_settings
        from ..runpod.worker import work

        leave_root(worker_vllm_settings(flags))
        return work(flags, arguments.stream, passed_on, make_engine)
    if arguments.command == "cog":
        from ..cog.server import serve_cog

        return serve_cog(flags, arguments.host, arguments.port)
    settings = Settings(**flags)
    if arguments.command == "router":
        from ..router.command import route

        return route(settings, arguments.host, arguments.port, passed_on)
    # If root filled the cache, every later worker on that volume would have to run as root to write to it.
    if arguments.command in ("serve", "fetch"):
        leave_root(settings)
    if arguments.command == "serve" and settings.node_rank:
        from ...node import follow_head

        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        follow_head(settings)
        return 0
    if arguments.command == "serve":
        from ..http.server import serve

        return serve(make_engine, settings, arguments.host, arguments.port)
    if arguments.command == "fetch":
        from ...weights.fetch import prepare

        prepared = prepare(settings, refresh=True)
        print((prepared.default_adapter or prepared).folder)  # What is printed can be given as the model.
        return 0
    if arguments.command in ("quantize", "compare"):
        return tuning.run(make_engine, settings, arguments)
    if arguments.command == "check":
        from .check import check

        return check(settings, arguments.output)
    fields, connect = _request_fields(arguments), partial(open_engine, make_engine=make_engine)
    if arguments.command == "chat":
        from .chat import chat

        return chat(connect, settings, fields, arguments.history)
    if arguments.text is not None and (arguments.batch or ("prompt" in fields and arguments.text != "-")):
        raise RequestError(
            "prompt", f"is given both as an argument and by {'--batch' if arguments.batch else '--prompt'}"
        )
    if arguments.batch:
        from ..batch.run import run_batch

        return run_batch(connect, settings, fields, arguments.batch, arguments.output)
    if arguments.output is not None:
        raise RequestError("output", "needs --batch. To keep one answer, redirect stdout")
    return _answer(connect, arguments, settings, fields)


def _answer(connect: OpenEngine, arguments: argparse.Namespace, settings: Settings, fields: Json) -> int:
    from .run import run
    from .sweep import sweep

    if arguments.text == "-":
        prompt = join_stdin(fields["prompt"]) if "prompt" in fields else read_stdin()
    else:
        prompt = join_stdin(arguments.text or "") if arguments.stdin else fields.get("prompt", arguments.text)
    command = sweep if ":" in fields.get("mix_alpha", "") else run
    reads_stdin = "-" in (arguments.text, arguments.stdin) or Path("/dev/stdin") in fields.get("images", ())
    with nullcontext() if reads_stdin else noting_unread_stdin():
        return command(connect, settings, fields | {"prompt": prompt}, arguments.json)


def main(make_engine: MakeEngine = Engine) -> None:
    parser = build_parser()
    arguments, rest = parser.parse_known_args()
    if arguments.command == "run" and rest == ["-"]:  # argparse misses a second positional after a flag.
        arguments.stdin = rest.pop()
    foreign = [word for word in rest if word.startswith("--") and not word.startswith(("--rp_", "--test_input"))]
    if arguments.command != "router" and (foreign or (rest and arguments.command != "runpod")):
        parser.error(f"unrecognized arguments: {' '.join(foreign or rest)}")
    show_progress()
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]  # An answer can hold any character.
    try:
        sys.exit(_dispatch(arguments, rest, make_engine))
    except SpoutError as error:
        notify(error)
        sys.exit(2 if isinstance(error, RequestError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # As after `| head`. Python would report it again as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        sys.exit(141)
