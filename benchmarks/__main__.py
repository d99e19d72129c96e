"""The benchmark's command line."""

import argparse
import asyncio
import json
import sys
import tempfile
from pathlib import Path

from engine import Settings, SpoutError
from engine.settings import installed_device

from . import ceiling, cold_start, grammars, limits, neighbours, report, samplers
from .compare import Runs, back_and_forth, measure, measure_paired
from .dummy import write_random_model
from .fast import write_fast_model
from .peers import BUILT_IN, Peer, built_in_peer, outside_peer, with_own_caches
from .traffic import run as traffic
from .traffic.cases import CASES
from .traffic.workload import RATE, SESSIONS


def main() -> None:
    parser = argparse.ArgumentParser(prog="./spout bench", description="Measure Spout beside its peers.")
    models = parser.add_mutually_exclusive_group()
    models.add_argument("--fast", action="store_true", help="use a model of one layer, which steps as fast as a GPU")
    models.add_argument("--model", help="a Hub id or a folder (default: the device's default model)")
    models.add_argument("--dummy", action="store_true", help="use random weights in the default GPU model's shape")
    parser.add_argument("--peers", nargs="*", choices=BUILT_IN, default=["cog", "http", "vllm-same", "vllm-default"])
    parser.add_argument("--awq", metavar="FOLDER", help="add the peer cog-awq, on this checkpoint of the same model")
    parser.add_argument(
        "--peer",
        action="append",
        default=[],
        metavar="NAME=URL|COMMAND",
        help="add an OpenAI-compatible server: its URL, or a command that starts it on {port}",
    )
    parser.add_argument("--rounds", type=int, default=3)
    turns = parser.add_mutually_exclusive_group()
    turns.add_argument("--once", nargs="*", default=[], metavar="NAME", help="slow peers, for the first round only")
    turns.add_argument("--paired", action="store_true", help="keep all peers up, and alternate wave by wave")
    turns.add_argument("--traffic", action="store_true", help="keep all peers up, and play seeded real traffic to each")
    parser.add_argument("--sessions", type=int, default=SESSIONS, help="sessions in a round of --traffic")
    parser.add_argument("--rate", type=float, default=RATE, help="sessions that arrive a second, with --traffic")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the first round of --traffic")
    parser.add_argument(
        "--cases", nargs="*", choices=CASES, default=[], help="play these after each round of --traffic"
    )
    parser.add_argument("--schemas", metavar="FOLDER", help="after each round of --traffic, fill in JSON Schemas")
    parser.add_argument("--cold", action="store_true", help="begin with empty compiler caches, one for each peer")
    parser.add_argument(
        "--cold-start", nargs="+", type=float, metavar="MB/S", help="start from empty caches, on a store of each speed"
    )
    parser.add_argument("--waves", type=int, default=1, help="waves of requests a round, at 8 and 32 streams")
    parser.add_argument("--tokens", type=int, default=64, help="output tokens a request")
    parser.add_argument("--ceiling", action="store_true", help="measure the front ends on a scripted token source")
    parser.add_argument("--limits", action="store_true", help="measure what large input costs")
    parser.add_argument("--neighbours", action="store_true", help="measure what a demanding caller costs another")
    parser.add_argument("--samplers", action="store_true", help="measure what mixing and each sampler cost")
    parser.add_argument("--streams", type=int, default=32, help="how many streams --samplers runs at once")
    parser.add_argument("--grammars", type=Path, metavar="FOLDER", help="compare grammar libraries on these schemas")
    parser.add_argument("--out", type=Path, default=Path("bench-results"))
    options = parser.parse_args()
    if options.limits:
        asyncio.run(limits.main(Settings(model=options.model).model_name, options.rounds))
        return
    if options.neighbours:
        asyncio.run(neighbours.main(Settings(model=options.model), options.rounds))
        return
    if options.grammars:
        grammars.main(Settings(model=options.model), options.grammars)
        return
    options.out.mkdir(parents=True, exist_ok=True)
    if options.ceiling:
        asyncio.run(ceiling.main(options.rounds, options.out))
        return

    with tempfile.TemporaryDirectory() as scratch:
        write_model = write_random_model if options.dummy else write_fast_model if options.fast else None
        settings = write_model(Path(scratch)) if write_model else Settings(model=options.model)
        if options.samplers:
            asyncio.run(samplers.main(settings, options.tokens, options.streams, options.rounds))
            return
        if options.cold_start:
            asyncio.run(cold_start.main(settings, options.peers, options.cold_start, options.rounds))
            return
        name = "Random weights in Mistral-7B-AWQ's shape" if options.dummy else settings.model_name
        peers = _peers(settings, options)
        if options.cold:
            peers = [with_own_caches(peer, Path(scratch, "caches", peer.name)) for peer in peers]
        if options.traffic:
            plan = traffic.Plan(
                name, options.rounds, options.sessions, options.rate, options.seed, options.cases, options.schemas
            )
            asyncio.run(traffic.main(peers, plan, options.out))
            return
        if options.paired:
            runs = asyncio.run(measure_paired(peers, options.tokens, options.rounds, options.waves))
        else:
            runs = _one_at_a_time(peers, options)
    print(report.write(runs, name, options.out))


def _peers(settings: Settings, options: argparse.Namespace) -> list[Peer]:
    all_up = options.paired or options.traffic
    if all_up and installed_device() == "gpu":  # Each would take nearly all of the GPU's memory.
        share = {"gpu_memory_utilization": round(0.85 / (len(options.peers) + bool(options.awq) or 1), 2)}
        settings = Settings(**settings.model_dump() | {"engine_args": share | settings.engine_args})
    peers = [built_in_peer(name, settings) for name in options.peers]
    if options.awq:
        peers.append(built_in_peer("cog", Settings(model=options.awq, engine_args=settings.engine_args), "cog-awq"))
    return peers + [outside_peer(text) for text in options.peer]


def _one_at_a_time(peers: list[Peer], options: argparse.Namespace) -> Runs:
    runs: Runs = {peer.name: [] for peer in peers}
    for number in range(options.rounds):
        for peer in back_and_forth(peers, number):
            if number and peer.name in options.once:
                continue
            print(f"Round {number + 1}: {peer.name}", file=sys.stderr)
            cold = options.cold and not number
            runs[peer.name].append(asyncio.run(measure(peer, options.tokens, number, options.waves, cold)))
            (options.out / "results.json").write_text(json.dumps({"runs": runs}))  # Survives a later failure.
    return runs


try:
    main()
except SpoutError as error:
    sys.exit(f"spout bench: {error}")
