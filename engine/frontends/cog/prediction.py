"""Cog's inputs -> a `Request`, and its chunks -> Cog's output and metrics."""

import asyncio
import json
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from dataclasses import asdict

from cog.input import FieldInfo

from ...core import Engine
from ...errors import SpoutError
from ...limits import Json
from ...outputs import Chunk, as_text
from ...request import ALIASES, Request
from ...stream import Stream, join
from ..openai.shapes import Reply
from .cancel import on_cancel
from .key_order import restore_key_order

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
    openai_stream = fields.pop("stream")
    # Cog fills in defaults, so the default is the only sign that an alias is to decide.
    if fields["max_new_tokens"] == Request.model_fields["max_new_tokens"].default and any(
        fields[alias] is not None for alias, name in ALIASES.items() if name == "max_new_tokens"
    ):
        del fields["max_new_tokens"]
    try:
        restore_key_order(fields)
        stream = engine.stream(Request(**fields), interval=INTERVAL)
    except SpoutError as error:
        return _failure(error)
    on_cancel(stream.cancel)
    chunks = _with_metrics(stream, record_metric)
    if fields["messages"] and openai_stream is not None:
        return _as_openai(chunks, Reply(fields.get("lora") or engine.model.name, chat=True), openai_stream)
    return _as_text(chunks)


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
