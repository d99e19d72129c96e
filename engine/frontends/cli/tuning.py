"""The arguments of `spout quantize` and `spout compare`."""

import argparse

from ...core import MakeEngine
from ...request.errors import RequestError
from ...settings import Settings

MAX_KL = 0.2
"""docs/fine-tunes.md has the measurements behind it."""


def add_arguments(quantize: argparse.ArgumentParser, compare: argparse.ArgumentParser) -> None:
    quantize.add_argument("source", metavar="MODEL", help="A model or an adapter: a folder or a Hub id.")
    quantize.add_argument("out", metavar="OUT", help="The new folder.")
    quantize.add_argument("--data", metavar="FILE", help="Your examples, to calibrate on and to check with.")
    quantize.add_argument(
        "--max-kl", type=float, default=MAX_KL, metavar="KL", help=f"Fail past this divergence (default: {MAX_KL})."
    )
    quantize.add_argument(
        "--iterations", type=int, metavar="N", help="Tuning steps for each block (default: 200, or 100 on a CPU)."
    )
    quantize.add_argument(
        "--group-size", type=int, metavar="N", help="128, 64 or 32 (default: the largest that fits the model)."
    )
    compare.add_argument("first", metavar="A", help="Anything that --model takes.")
    compare.add_argument("second", metavar="B", help="The model to compare with it.")
    compare.add_argument("--data", required=True, metavar="FILE", help="Examples, with or without references.")
    for parser in (quantize, compare):
        parser.add_argument("--prompt", metavar="TEXT", help="The prompt, with {column} for each column of --data.")
        parser.add_argument("--json", action="store_true", help="Print the figures as JSON.")


def run(make_engine: MakeEngine, settings: Settings, arguments: argparse.Namespace) -> int:
    if arguments.model or "model" in settings.engine_args:
        raise RequestError("model", f"is an argument of `spout {arguments.command}`, and not a flag")
    if arguments.command == "compare":
        from ..tuning.compare import compare

        models = (arguments.first, arguments.second)
        return compare(make_engine, settings, models, arguments.data, arguments.prompt, arguments.json)
    from ..tuning.quantize import Options, quantize

    options = Options(
        arguments.max_kl, arguments.data, arguments.prompt, arguments.iterations, arguments.group_size, arguments.json
    )
    return quantize(make_engine, settings, arguments.source, arguments.out, options)
