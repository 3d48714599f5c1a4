"""The flags that several commands share, and their meaning as arguments of the Python API."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, get_args

import finback
from finback.cli.terminal import progress_bars
from finback.core.placement import Backend

if TYPE_CHECKING:
    from finback.api import Model


def positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number, 1 or more, not {text!r}")
    return int(text)


def _gpu_numbers(text: str) -> str:
    return ",".join(f"cuda:{number.strip()}" for number in text.split(","))


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("model", nargs="?", metavar="MODEL", help="a GGUF file, or 'demo'")
    which.add_argument("-m", "--model", dest="model_flag", metavar="MODEL", help="the same")

    group = parser.add_argument_group("placement")
    group.add_argument(
        "--ctx",
        "--max-ctx",
        type=positive,
        metavar="N",
        help="longest sequence (default: 131072, or less if that is all that fits)",
    )
    group.add_argument(
        "--chunk", "--prefill-chunk", type=positive, metavar="N", help="most tokens in a step"
    )
    group.add_argument(
        "--max-streams", type=positive, metavar="N", help="most sequences running at once"
    )
    group.add_argument(
        "--devices",
        "--target-device",
        "--target-devices",
        metavar="DEVICE",
        help="cuda:N, hip:N or cpu (default: the best GPU, or the CPU if there is none)",
    )
    group.add_argument(
        "--gpu-devices", dest="devices", type=_gpu_numbers, metavar="N", help="a GPU by number"
    )
    group.add_argument(
        "--backend",
        choices=get_args(Backend),
        help="default: triton on a GPU, reference (plain torch) on the CPU",
    )


def load_model(args: argparse.Namespace) -> Model:
    with progress_bars() as progress:
        return finback.load(
            args.model if args.model_flag is None else args.model_flag,
            devices=args.devices,
            ctx=args.ctx,
            chunk=args.chunk,
            max_streams=args.max_streams,
            backend=args.backend,
            progress=progress,
        )
