"""The benchmark's command line."""

import argparse
import asyncio
import json
import sys
import tempfile
from pathlib import Path

from engine import Settings, SpoutError

from . import ceiling, grammars, limits, neighbours, report, samplers
from .compare import Runs, back_and_forth, measure, measure_paired
from .dummy import write_dummy_model
from .fast import write_fast_model
from .peers import BUILT_IN, Peer, built_in_peer, outside_peer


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
        write_model = write_dummy_model if options.dummy else write_fast_model if options.fast else None
        settings = write_model(Path(scratch)) if write_model else Settings(model=options.model)
        if options.samplers:
            asyncio.run(samplers.main(settings, options.tokens, options.streams, options.rounds))
            return
        peers = [built_in_peer(name, settings) for name in options.peers]
        if options.awq:
            peers.append(built_in_peer("cog", Settings(model=options.awq), "cog-awq"))
        peers += [outside_peer(text) for text in options.peer]
        if options.paired:
            runs = asyncio.run(measure_paired(peers, options.tokens, options.rounds))
        else:
            runs = _one_at_a_time(peers, options)
    print(report.write(runs, settings.model_name, options.out))


def _one_at_a_time(peers: list[Peer], options: argparse.Namespace) -> Runs:
    runs: Runs = {peer.name: [] for peer in peers}
    for number in range(options.rounds):
        for peer in back_and_forth(peers, number):
            if number and peer.name in options.once:
                continue
            print(f"Round {number + 1}: {peer.name}", file=sys.stderr)
            runs[peer.name].append(asyncio.run(measure(peer, options.tokens, number)))
            (options.out / "results.json").write_text(json.dumps({"runs": runs}))  # Survives a later failure.
    return runs


try:
    main()
except SpoutError as error:
    sys.exit(f"spout bench: {error}")
