"""Write a model with random weights, to try hardware before a download."""

from __future__ import annotations

import argparse
from dataclasses import replace
from typing import TYPE_CHECKING

from finback.cli.terminal import note, progress_bars
from finback.core.errors import OptionError
from finback.core.user_input import path_name

if TYPE_CHECKING:
    from finback.weights.synth.presets import Preset
    from finback.weights.synth.v41 import V41Preset

_LIMITS = {"experts": (6, 1024), "buckets": (2, 64_000_000)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s PRESET FILE [options]"
    parser.add_argument(
        "preset",
        metavar="PRESET",
        help="flash (the real model's size, 81 GiB), slice (four of its layers) or mini; for V4.1, "
        "v41-flash (341 GiB), v41-slice or v41-mini",
    )
    parser.add_argument("file", type=path_name, metavar="FILE", help="the GGUF file to write")
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument(
        "--mix",
        default="q2",
        metavar="M",
        help="the formats: antirez's q2 (default), q4 or mxfp4; unsloth's ud-iq2-xxs or "
        "ud-iq3-xxs; converter (llama.cpp's); q3-k; or iq1",
    )
    kind.add_argument(
        "--drafter",
        choices=("dspark", "mtp"),
        help="write a drafter for the preset instead, in its published formats",
    )
    parser.add_argument(
        "--routing",
        choices=("even", "skewed"),
        default="even",
        help="skewed favours some experts, as a trained router does (default: even)",
    )
    parser.add_argument(
        "--experts", type=int, metavar="N", help="V4.1 only: the experts in each layer"
    )
    parser.add_argument(
        "--buckets", type=int, metavar="N", help="V4.1 only: the rows of each Engram column"
    )
    parser.add_argument("--seed", type=int, default=0, metavar="S", help="default: 0")


def execute(args: argparse.Namespace) -> int:
    from finback.weights.synth import write_synthetic
    from finback.weights.synth.drafters import write_synthetic_drafter
    from finback.weights.synth.writer import check_replaceable

    if args.drafter and args.routing != "even":
        raise OptionError("--routing is for a model. Leave it out with --drafter.")
    preset = _resized_preset(args)
    check_replaceable(args.file)
    with progress_bars() as progress:
        if args.drafter:
            write_synthetic_drafter(args.file, preset, args.drafter, args.seed, progress)
        else:
            write_synthetic(args.file, preset, args.mix, args.seed, progress, routing=args.routing)
    note(f"Wrote {args.file}. Its weights are random, so its answers are noise.")
    return 0


def _resized_preset(args: argparse.Namespace) -> Preset | V41Preset:
    from finback.weights.synth.v41 import V41Preset
    from finback.weights.synth.writer import choose_preset

    preset = choose_preset(args.preset)
    for name, (least, most) in _LIMITS.items():
        if (size := getattr(args, name)) is None:
            continue
        if not isinstance(preset, V41Preset):
            raise OptionError(f"--{name} is for the v41 presets. Leave it out with {args.preset}.")
        if not least <= size <= most:
            raise OptionError(f"--{name} takes {least} to {most:,}, not {size:,}.")
        preset = replace(preset, **{name: size})
    return preset
