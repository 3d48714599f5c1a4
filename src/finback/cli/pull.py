"""Download a model from Hugging Face, or list the choices."""

from __future__ import annotations

import argparse
import shlex
from typing import TYPE_CHECKING

from finback.cli.terminal import note, progress_bars, show
from finback.core.errors import DeviceError, ModelFileError, OptionError
from finback.core.units import format_bytes

if TYPE_CHECKING:
    from finback.core.placement import Placement
    from finback.hardware.devices import Hardware
    from finback.weights.hub.catalog import Source


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "name",
        nargs="?",
        metavar="NAME",
        help="a short name such as q2, or OWNER/REPO[:PATTERN] (default: list the short names)",
    )
    parser.add_argument(
        "--assume",
        action="append",
        metavar="NAME=GIB",
        help="list the placements for another machine: cuda:0=24, cpu=64; may be repeated",
    )


def execute(args: argparse.Namespace) -> int:
    if args.name is None:
        _list_choices(args.assume)
    elif args.assume:
        raise OptionError("--assume belongs to the list of choices. Leave out NAME to see it.")
    else:
        _download(args.name)
    return 0


def _download(name: str) -> None:
    from finback.weights.hub.download import pull

    try:
        with progress_bars() as progress:
            path = pull(name, progress)
    except KeyboardInterrupt:
        note("Stopped. What has arrived is kept, and the same command resumes.")
        raise
    show(f"{path}\n")
    note(f"Done. Other commands take {shlex.quote(name)} in place of this path.")


def _list_choices(assumed: list[str] | None) -> None:
    from finback.hardware.devices import assume, probe
    from finback.planner.options import Options
    from finback.planner.preflight import usable
    from finback.weights.hub.catalog import DRAFTERS, MODELS

    hardware = assume(assumed) if assumed else usable(probe(), Options())
    lines = [("name", "size", "pulled", "placement", "what it is")]
    for name, each in {**MODELS, **DRAFTERS}.items():
        placement = _placement(name, hardware) if name in MODELS else ""
        lines.append(
            (name, format_bytes(each.nbytes), _pulled(each.source), placement, each.summary)
        )
    width = max(len(line[3]) for line in lines)
    for line in lines:
        show("{:<10} {:>9}  {:<6}  {:<{w}}  {}\n".format(*line, w=width))
    note("`finback pull NAME` downloads one. NAME may also be OWNER/REPO[:PATTERN].")


def _pulled(source: Source) -> str:
    from finback.weights.hub.cache import find_cached

    try:
        return "yes" if find_cached(source) else ""
    except ModelFileError:  # using the name says why
        return "?"


def _placement(name: str, hardware: Hardware) -> str:
    from finback.planner.options import Options
    from finback.planner.plan import plan
    from finback.weights.hub.catalog import MODELS
    from finback.weights.hub.sketch import sketch

    try:
        placement = plan(sketch(name), hardware, Options())
    except DeviceError:
        return "does not fit"
    return _in_brief(placement, MODELS[name].nbytes > hardware.host_free)


def _in_brief(placement: Placement, exceeds_ram: bool) -> str:
    stages = placement.stages
    text = f"{placement.mode} on {' + '.join(stage.device for stage in stages)}"
    hot, cold = sum(s.hot_experts for s in stages), sum(s.cold_experts for s in stages)
    if cold:
        text += f", {hot * 100 // (hot + cold)}% hot"
    uses_ram = cold or any(stage.device == "cpu" for stage in stages)
    return f"{text}, exceeds RAM" if uses_ram and exceeds_ram else text
