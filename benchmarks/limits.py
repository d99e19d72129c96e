"""What large input costs `spout serve`, below its limits and past them."""

import io
import json
import resource
import secrets
import sys
import time

from .peers import Peer, Running, launch
from .report import table

# The server may allocate this much more than it has when it becomes ready.
MEMORY_CAP = 2 * 2**30


def _turns(count: int) -> list[dict[str, str]]:
    return [{"role": ("user", "assistant")[n % 2], "content": "A short line of chat."} for n in range(count)]


def _bodies() -> dict[str, str]:
    cases: dict[str, dict[str, object]] = {
        "5 MiB prompt": {"prompt": "a b " * (5 * 2**18)},
        "20 MiB body": {"prompt": "a b " * (5 * 2**20)},
        "200,000 messages": {"messages": _turns(200_000)},
        "4,000,000 values": {"stop": [[]] * 4_000_000},
        "100,000 stop strings": {"stop": ["stop"] * 100_000},
    }
    for scale in (1, 10):
        cases[f"{400 * scale:,} kB prompt"] = {"prompt": "some more words here" * 20_000 * scale}
        cases[f"{400 * scale:,} kB of control tokens"] = {"prompt": "<|im_end|>" * 40_000 * scale}
        cases[f"{1000 * scale:,} messages"] = {"messages": _turns(1000 * scale)}
    deep = {"100,000 levels": "[" * 100_000}
    usual = {"prompt": "Hi", "cache_salt": secrets.token_hex()}  # A new salt keeps earlier rounds out of the caches.
    return deep | {name: json.dumps(usual | fields, separators=(",", ":")) for name, fields in cases.items()}


async def _refuse(server: Running, body: str) -> dict[str, float]:
    assert server.process
    with open(f"/proc/{server.process.pid}/clear_refs", "w") as peak:
        peak.write("5")  # Resets the peak that is read below.
    before, began = server.process.memory_info().rss, time.perf_counter()
    async with server.session.post("/generate/", data=io.BytesIO(body.encode())) as response:
        await response.read()
    seconds = time.perf_counter() - began
    with open(f"/proc/{server.process.pid}/status") as status:
        highest = next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))
    return {"status": response.status, "seconds": seconds, "extra MB": (highest - before) / 1e6}


async def main(model: str, rounds: int) -> None:
    """A request below the input limits is tokenised whole, and then refused as too long for the context."""
    command = [sys.executable, "-m", "engine", "serve", "--port", "{port}", "--model", model]
    async with launch(Peer("http", "http", command)) as server:
        assert server.process
        cap = server.process.memory_info().data + MEMORY_CAP
        server.process.rlimit(resource.RLIMIT_DATA, (cap, cap))
        results = [{name: await _refuse(server, body) for name, body in _bodies().items()} for _ in range(rounds)]
    columns = ("status", "seconds", "extra MB")
    print(table({column: [{name: cases[name][column] for name in cases} for cases in results] for column in columns}))
