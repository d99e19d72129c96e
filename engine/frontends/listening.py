"""What the servers share: taking a port, accepting callers on it, and noticing that one has left."""

import asyncio
import logging
import os
import resource
import socket
from collections.abc import Awaitable, Callable, Coroutine

from ..request.errors import SetupError
from ..request.hosts import is_loopback

log = logging.getLogger("spout")

# Load balancers reuse an idle connection for up to 60 s. A request is lost if the server closes it at that moment.
IDLE_SECONDS = 75
_ACCEPTS_A_TURN = 16


def bind(host: str, port: int, warning: str | None) -> socket.socket:
    """Bind before the model loads, so that a port in use is reported at once."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise SetupError(f"Can't listen on {host}:{port}: {error}. Choose another --host or --port.") from None
    # Each connection takes a descriptor, or two in a proxy, and the usual soft limit is only 1,024.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    # Connections inherit this. Without it, Nagle's algorithm would delay a stream's small writes.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # The engine's core is forked. Its copy would keep the port open, and callers waiting, after the server had stopped.
    os.register_at_fork(after_in_child=listener.close)
    if warning and not is_on_loopback(listener):
        log.warning("Warning: anyone who can reach %s:%d can use the model. %s", host, port, warning)
    return listener


def with_copies(listener: socket.socket) -> list[socket.socket]:
    """The sockets to serve. In each turn of its loop, libuv accepts only one connection from each.

    With hundreds of streams a turn takes 20 ms or more, so on one socket a burst of callers would wait for seconds.
    """
    copies = [listener.dup() for _ in range(_ACCEPTS_A_TURN - 1)]
    for copy in copies:
        os.register_at_fork(after_in_child=copy.close)
    return [listener, *copies]


async def until_the_caller_leaves(work: Coroutine[None, None, None], receive: Callable[[], Awaitable[object]]) -> None:
    """Cancel `work` if the caller disconnects. Once the body is read, ASGI's `receive` returns only then."""
    tasks = [asyncio.create_task(work), asyncio.ensure_future(receive())]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        for task in tasks:
            task.cancel()


def is_on_loopback(listener: socket.socket) -> bool:
    return is_loopback(listener.getsockname()[0])


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
