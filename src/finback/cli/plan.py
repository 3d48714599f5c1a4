"""Show where a model would run and how fast, even before it is downloaded."""

import argparse
import json

from finback.cli.flags import add_model_flags, load_options, model_path
from finback.cli.terminal import note, show
from finback.core.errors import OptionError
from finback.core.placement import LOCAL
from finback.planner.options import Options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    parser.add_argument(
        "--assume",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="plan for other hardware: cuda:0=rtx3090, cuda:0=24 (GiB), hip:0=120:unified, cpu=64 "
        "(GiB), disk=3.5 (GB/s), bus=12 (GB/s), cores=8, or a worker's, such as halo/hip:0=120; "
        "may be repeated",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def execute(args: argparse.Namespace) -> int:
    from finback.hardware.assumed import assume_nodes, names_devices
    from finback.planner.cluster import plan_assumed
    from finback.planner.preflight import advise, place_on
    from finback.planner.report.splits import with_splits
    from finback.planner.report.summary import Report
    from finback.weights.checkpoint import open_checkpoint
    from finback.weights.drafters.opening import with_drafter
    from finback.weights.hub.sketch import sketch, yet_to_pull

    options = Options(**load_options(args))
    nodes = assume_nodes(args.assume)
    name = yet_to_pull(model_path(args))
    model = sketch(name) if name else open_checkpoint(model_path(args))
    checkpoint = with_drafter(model, options.draft)
    own = [entry.rpartition("/")[2] for entry in args.assume]
    if len(nodes) == 1 and options.wants_workers:
        raise OptionError(
            "A cluster's plan depends on every node. Describe them with --assume, such as "
            "--assume cuda:0=24 --assume halo/hip:0=120."
        )

    def report_for(options: Options) -> Report:
        if len(nodes) > 1:
            return plan_assumed(checkpoint, nodes, options, options.layers)
        if names_devices(own):
            return place_on(checkpoint, nodes[LOCAL], options)
        return advise(checkpoint, options, own)

    report = with_splits(report_for, options)
    text = json.dumps(report.as_json(), indent=2) if args.json else report.as_text()
    show(f"{text}\n")
    if name:
        note(f"This plan is from the known shapes of {name}. To fetch it: finback pull {name}")
    return 0
