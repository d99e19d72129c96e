"""The events of a streamed response, and the loop that makes them from streams of chunks."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import ExitStack, aclosing
from typing import NamedTuple

from ...request.errors import SpoutError
from ...request.outputs import Chunk
from ...request.types import Json
from ...runtime.stream import Stream, interleave


class Event(NamedTuple):
    """`data` is None only in `DONE`. A `large` event is encoded in a thread, as it would hold up the event loop."""

    data: Json | None
    name: str | None = None
    large: bool = False

    @property
    def error_message(self) -> str | None:
        """Why the stream failed, if this event says so. All three APIs have it in `error.message`."""
        return self.data["error"]["message"] if self.data and "error" in self.data else None


DONE = Event(None)
# Each item holds the events that are ready together, so that they take one write to the socket.
Events = AsyncGenerator[list[Event], None]


async def stream_events(
    streams: Sequence[Stream],
    on_chunk: Callable[[Chunk, int], list[Event]],
    on_error: Callable[[SpoutError], list[Event]],
    on_start: Callable[[], list[Event]] = list,
    on_end: Callable[[], list[Event]] = list,
    is_large: Callable[[Chunk], object] = lambda chunk: chunk.prompt_logprobs,
) -> Events:
    """The events of one call's streams. `on_chunk` also gets the index of the chunk's stream.

    A refused request raises here, before any event. Closing the result cancels the streams.
    """

    async def events() -> Events:
        with ExitStack() as reading:
            for stream in streams:
                reading.enter_context(stream)
            try:
                yield []
                if first := on_start():
                    yield first
                async with aclosing(interleave(streams)) as chunks:
                    async for index, chunk in chunks:
                        if is_large(chunk):
                            made = await asyncio.to_thread(on_chunk, chunk, index)
                            yield [event._replace(large=True) for event in made]
                        else:
                            yield on_chunk(chunk, index)
                last = on_end()
            except SpoutError as error:
                last = on_error(error)
        if last:
            yield last

    await streams[0].accepted()
    result = events()
    await anext(result)  # Closing a generator that has never run would not cancel the streams.
    return result
