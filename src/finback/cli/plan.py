"""Show where a model would run, from its header alone."""

import argparse
import json

from finback.cli.flags import add_model_flags, load_options, model_path
from finback.cli.terminal import show
from finback.core.errors import OptionError
from finback.core.placement import LOCAL
from finback.planner.options import Options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    parser.add_argument(
        "--assume",
        action="append",
        metavar="NAME=GIB",
        help="plan for other hardware: cuda:0=24, hip:0=120:unified, cpu=64, or a worker's, "
        "such as halo/hip:0=120; may be repeated",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def execute(args: argparse.Namespace) -> int:
    from finback.hardware.devices import assume_nodes
    from finback.planner.cluster import plan_assumed
    from finback.planner.preflight import place, place_on
    from finback.weights.checkpoint import open_checkpoint
    from finback.weights.drafters.opening import with_drafter

    options = Options(**load_options(args))
    checkpoint = with_drafter(open_checkpoint(model_path(args)), options.draft)
    nodes = assume_nodes(args.assume or ())
    if len(nodes) > 1:
        report = plan_assumed(checkpoint, nodes, options, options.layers)
    elif options.wants_workers:
        raise OptionError(
            "A cluster's plan depends on every node. Describe them with --assume, such as "
            "--assume cuda:0=24 --assume halo/hip:0=120."
        )
    elif args.assume:
        report = place_on(checkpoint, nodes[LOCAL], options)
    else:
        report = place(checkpoint, options)
    text = json.dumps(report.as_json(), indent=2) if args.json else report.as_text()
    show(f"{text}\n")
    return 0
