"""Streams as server-sent events."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import ExitStack, aclosing

from ....request.errors import SpoutError
from ....request.outputs import Chunk
from ....request.types import Json
from ....runtime.stream import Stream, interleave
from .shapes import Events, error_body, event


async def event_stream(stream: Stream, shape: Callable[[Chunk], Json], closing: str = "") -> Events:
    """A stream as server-sent events. A request that is refused raises here, before any is sent."""
    return await choice_events([stream], lambda chunk, _: shape(chunk), lambda: closing, closing)


async def choice_events(
    streams: Sequence[Stream], shape: Callable[[Chunk, int], Json], closing: Callable[[], str], after_error: str
) -> Events:
    """The same for the streams of one call. `shape` also gets the index of a chunk's stream."""

    async def events() -> Events:
        with ExitStack() as reading:
            for stream in streams:
                reading.enter_context(stream)
            try:
                yield ""
                async with aclosing(interleave(streams)) as chunks:
                    async for index, chunk in chunks:
                        # A whole prompt's log-probabilities take too long to format on the event loop.
                        data = (
                            await asyncio.to_thread(shape, chunk, index)
                            if chunk.prompt_logprobs
                            else shape(chunk, index)
                        )
                        yield event(data)
                end = closing()
            except SpoutError as error:
                yield event(error_body(error))
                end = after_error
        if end:
            yield end

    await streams[0].accepted()
    result = events()
    await anext(result)  # Closing a generator that has never run would not cancel the streams.
    return result
