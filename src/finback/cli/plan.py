"""Show where a model would run, from its header alone."""

import argparse
import json

from finback.cli.flags import add_model_flags, model_path, placement_options
from finback.cli.terminal import show
from finback.planner.options import Options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    parser.add_argument(
        "--assume",
        action="append",
        metavar="NAME=GIB",
        help="plan for other hardware: cuda:0=24, hip:0=120:unified, cpu=64; may be repeated",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def execute(args: argparse.Namespace) -> int:
    from finback.planner.hardware import assume
    from finback.planner.place import place, place_on
    from finback.weights.checkpoint import open_checkpoint

    options = Options(**placement_options(args))
    checkpoint = open_checkpoint(model_path(args))
    if args.assume:
        report = place_on(checkpoint, assume(args.assume), options)
    else:
        report = place(checkpoint, options)
    if args.json:
        print(json.dumps(report.as_json(), indent=2))
    else:
        show(f"{report.as_text()}\n")
    return 0
