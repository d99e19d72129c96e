"""Cog's inputs -> a `Request`, and its chunks -> Cog's output and metrics."""

import asyncio
import json
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextvars import Context, copy_context
from dataclasses import asdict

from cog.input import FieldInfo

from ...core import Engine
from ...defaults import build_request
from ...errors import SpoutError
from ...limits import Json
from ...outputs import Chunk, as_text
from ...stream import Stream, join
from ..openai.shapes import Reply
from ..request_log import RequestLog
from .cancel import on_cancel
from .key_order import restore_key_order
from .setup import built_in_default, check_health, set_up

__all__ = ["INTERVAL", "check_health", "set_up", "start_prediction"]

# Coglet passes only a few thousand chunks a second, and sends a webhook for each.
INTERVAL = 0.05
_REPLICATE_METRICS = {
    "input_token_count": "prompt_tokens",
    "token_input_count": "prompt_tokens",
    "output_token_count": "completion_tokens",
    "token_output_count": "completion_tokens",
}


def start_prediction(engine: Engine, inputs: Json, record_metric: Callable[[str, object], object]) -> Iterator[str]:
    """Start generating, and return a plain generator: the only kind that coglet streams."""
    # Called directly, `predict` gets the `Input` itself for each omitted argument.
    fields = {name: value.default if isinstance(value, FieldInfo) else value for name, value in inputs.items()}
    openai_stream, defaults = fields.pop("stream", None), engine.settings.defaults
    # Replicate's form sends every default, and those must give way to an alias or to a field that they can't go with.
    fields = {name: value for name, value in fields.items() if value != defaults.get(name, built_in_default(name))}
    context = copy_context()
    entry = RequestLog(engine.settings.log, "/predictions", _prediction_id(context))
    try:
        restore_key_order(fields)
        request = build_request(fields, defaults)
        with entry.collecting():
            stream = engine.stream(request, interval=INTERVAL)
    except SpoutError as error:
        return _logged(_failure(error), entry, context)
    on_cancel(stream.cancel)
    chunks = _with_metrics(stream, record_metric)
    if request.messages and openai_stream is not None:
        reply = Reply(request.lora or engine.settings.public_name, chat=True)
        return _logged(_as_openai(chunks, reply, openai_stream), entry, context)
    return _logged(_as_text(chunks), entry, context)


def _prediction_id(context: Context) -> object:
    """Coglet gives no other access to it. Without it, the line of log gets an id of its own."""
    return next((value for variable, value in context.items() if variable.name == "_coglet_prediction_id"), None)


def _logged(output: Iterator[str], entry: RequestLog, context: Context) -> Iterator[str]:
    """Cog tells whose log a line is by the context of `predict`, which it doesn't keep for the generator."""
    status = "canceled"
    try:
        yield from output
        status = "succeeded"
    except Exception:
        status = "failed"
        raise
    finally:
        context.run(entry.write, status)


def _failure(error: SpoutError) -> Iterator[str]:
    """Raised from `predict` itself, an error that quotes the word "cancelled" would count as a cancel."""
    yield from ()
    raise error


def _with_metrics(stream: Stream, record_metric: Callable[[str, object], object]) -> Iterator[Chunk]:
    """The output is only text, so ids and log-probabilities go in the metrics, with the summary."""
    details: Json = {}
    try:
        for chunk in stream:
            for name, items in chunk.token_details().items():
                details.setdefault(name, []).extend(items)
            if chunk.summary:
                metrics = asdict(chunk.summary) | details
                for name, value in (metrics | {ours: metrics[of] for ours, of in _REPLICATE_METRICS.items()}).items():
                    record_metric(name, value)
            yield chunk
    except CancelledError:
        raise asyncio.CancelledError from None


def _as_text(chunks: Iterator[Chunk]) -> Iterator[str]:
    for text in as_text(chunks):
        if text.startswith(("https:", "data:")):  # Replicate's client would take the chunk for a file.
            yield text[0]
            text = text[1:]
        if text:
            yield text


def _as_openai(chunks: Iterator[Chunk], reply: Reply, streamed: bool) -> Iterator[str]:
    if streamed:
        yield from (json.dumps(reply.piece(chunk)) for chunk in chunks)
    else:
        yield json.dumps(reply.whole(join(list(chunks))))
