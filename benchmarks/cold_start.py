"""Seconds from launch to the first token with empty caches, against the bare download and a warm start."""

import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import median

import aiohttp

from engine import Settings
from engine.weights.fetch import prepare

from .compare import back_and_forth
from .load import ask
from .peers import Peer, built_in_peer, launch, with_own_caches
from .store import BUCKET_URL, HUB_ID, Store


async def main(settings: Settings, kinds: list[str], speeds: list[float], rounds: int) -> None:
    """Each of Spout's peers starts from the Hub and from a bucket, and vLLM's from the Hub."""
    folder = prepare(settings).folder
    peers = [peer for kind in kinds for peer in _from_each_source(built_in_peer(kind, settings))]
    print("| MB/s | Peer | Download | Warm | Cold | Cold ÷ the longer of the two |\n|---|---|---|---|---|---|")
    for speed in speeds:
        store, rows = Store(folder, speed), defaultdict(list)
        async with store.serving():
            for number in range(rounds):
                download = await _bare_download(store)
                for peer in back_and_forth(peers, number):
                    with tempfile.TemporaryDirectory() as caches:
                        empty = with_own_caches(peer, Path(caches))
                        variables = store.variables | {"HF_HOME": caches, "HF_HUB_CACHE": f"{caches}/hub"}
                        empty = replace(empty, variables=empty.variables | variables)
                        cold, warm = await _first_token(empty), await _first_token(empty)
                    rows[peer.name].append((download, warm, cold, cold / max(download, warm)))
        for name, runs in rows.items():
            *seconds, ratios = zip(*runs, strict=True)
            cells = [f"{median(column):.1f}" for column in seconds]
            cells.append(f"{median(ratios):.2f} ({min(ratios):.2f}–{max(ratios):.2f})")
            print(f"| {speed:g} | {name} | {' | '.join(cells)} |", flush=True)


def _from_each_source(peer: Peer) -> list[Peer]:
    if "SPOUT_MODEL" not in peer.variables:
        command = [f"--model={HUB_ID}" if word.startswith("--model=") else word for word in peer.command]
        return [replace(peer, command=[word for word in command if not word.startswith("--tokenizer=")])]
    sources = {peer.name: HUB_ID, f"{peer.name}, from a bucket": BUCKET_URL}
    return [replace(peer, name=n, variables=peer.variables | {"SPOUT_MODEL": model}) for n, model in sources.items()]


async def _bare_download(store: Store) -> float:
    began = time.perf_counter()
    async with aiohttp.ClientSession(store.url, timeout=aiohttp.ClientTimeout()) as session:
        for name in store.files:
            async with session.get(f"/bench/model/{name}") as response:
                async for _ in response.content.iter_any():
                    pass
    return time.perf_counter() - began


async def _first_token(peer: Peer) -> float:
    async with launch(peer) as server:
        seconds = (await ask(server, "Once upon a time", 1)).ended - server.launched
    phases = next((line for line in server.log.splitlines() if line.startswith("Loaded in")), "")
    print(f"{peer.name}: {seconds:.1f} s. {phases}", file=sys.stderr)
    return seconds
