"""Time the kernels' launch settings on this GPU, and store the best for later loads."""

import argparse

from finback.cli.terminal import progress_bars, show
from finback.core.errors import DeviceError
from finback.core.user_input import path_name, positive

DEFAULT_MODEL = "q2"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        nargs="?",
        default=DEFAULT_MODEL,
        type=path_name,
        metavar="MODEL",
        help="a path or a name, pulled or not; only its shapes and formats count (default: q2)",
    )
    parser.add_argument("--devices", metavar="D,D", help="default: one GPU of each model")
    parser.add_argument(
        "--seconds",
        type=positive,
        default=240,
        metavar="N",
        help="start no more alternatives after so long on a GPU (default: 240)",
    )
    parser.epilog = "No result changes. Keep other work off the GPU meanwhile."


def execute(args: argparse.Namespace) -> int:
    from finback.doctor.targets import shapes_of, usable_cards
    from finback.planner.options import Options

    named = Options(devices=args.devices).named_devices
    checkpoint = shapes_of(args.model)
    cards = dict(reversed(usable_cards(named)))  # like cards share their settings
    if not cards:
        raise DeviceError("There is no GPU that can run the kernels. See `finback doctor`.")

    from finback.doctor.tuner import tune_and_store  # imports Triton

    for card, device in reversed(cards.items()):
        with progress_bars() as progress:
            tuned = tune_and_store(checkpoint, card, device, args.seconds, progress)
        show(f"{device} ({card.name}), against the shipped settings:\n")
        for size, speed_up in tuned.speed_ups.items():
            show(f"{size:>7,} tokens a step: {speed_up:.2f} times as fast\n")
        show(f"Changed {len(tuned.chosen)} of {len(tuned.tried)} settings, in {card.path}.\n")
        if tuned.untried:
            show(f"There was no time for {tuned.untried} more. Run it again to try them.\n")
    return 0
