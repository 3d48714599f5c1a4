"""Check the GPUs, the driver, the torch build and the kernels, and name each fix."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from typing import TYPE_CHECKING

from finback.cli.terminal import progress_bars, show
from finback.cli.tune import DEFAULT_MODEL
from finback.core.user_input import path_name

if TYPE_CHECKING:
    from finback.doctor.checks import Finding


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--kernels",
        nargs="?",
        const=DEFAULT_MODEL,
        type=path_name,
        metavar="MODEL",
        help="also compare each kernel with its reference, and replayed graphs with launched "
        "steps, at the shapes and formats of a path or a name, pulled or not (default: q2)",
    )
    parser.epilog = "The exit status is 1 if there is anything to fix."


def execute(args: argparse.Namespace) -> int:
    status = 0
    for finding in _findings(args.kernels):
        if finding.fix:
            status = 1
            lines = f"PROBLEM  {finding.summary}\n    fix  {finding.fix}"
        else:
            lines = f"     ok  {finding.summary}"
        show(f"{lines}\n")
    return status


def _findings(model: str | None) -> Iterator[Finding]:
    from finback.doctor.checks import Finding
    from finback.doctor.examine import examine

    yield from examine()
    if model is None:
        return

    from finback.doctor.targets import shapes_of, usable_cards

    checkpoint, cards = shapes_of(model), usable_cards()
    if not cards:
        yield Finding("No GPU can run the kernels, so none were compared with their references.")
    seen = set()
    for card, device in cards:
        from finback.doctor.examine_kernels import examine_kernels  # imports Triton

        yield from examine_kernels(checkpoint, card, device, progress_bars, afresh=card not in seen)
        seen.add(card)
