"""Download a model from Hugging Face, or list the choices."""

from __future__ import annotations

import argparse
import math
import shlex
from typing import TYPE_CHECKING

from finback.cli.terminal import note, progress_bars, show
from finback.core.errors import DeviceError, ModelFileError, OptionError
from finback.core.placement import LOCAL
from finback.core.units import format_bytes

if TYPE_CHECKING:
    from finback.core.placement import Placement
    from finback.hardware.devices import Hardware
    from finback.weights.hub.catalog import RepoPattern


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
        metavar="NAME=VALUE",
        help="list the placements and speeds for another machine: cuda:0=rtx3090, cuda:0=24, "
        "cpu=64, disk=3.5; may be repeated",
    )


def execute(args: argparse.Namespace) -> int:
    if args.name is None:
        _list_choices(args.assume or [])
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


def _list_choices(assumed: list[str]) -> None:
    from finback.weights.hub.catalog import DRAFTERS, MODELS

    hardware = _hardware(assumed)
    lines = [("name", "size", "pulled", "placement", "decode", "prefill", "what it is")]
    for name, each in {**MODELS, **DRAFTERS}.items():
        outlook = _outlook(name, hardware) if name in MODELS else ("", "", "")
        lines.append(
            (name, format_bytes(each.nbytes), _pulled(each.source), *outlook, each.summary)
        )
    first, width = (max(len(line[column]) for line in lines) for column in (0, 3))
    for line in lines:
        show("{:<{f}} {:>9}  {:<6}  {:<{w}}  {:>6}  {:>7}  {}\n".format(*line, f=first, w=width))
    if any(line[4] for line in lines[1:]):
        note("The speeds are estimates, in tokens/s. `finback plan NAME` says what they assume.")
    note("`finback pull NAME` downloads one. NAME may also be OWNER/REPO[:PATTERN].")


def _hardware(assumed: list[str]) -> Hardware:
    from finback.hardware.assumed import assume, names_devices, with_assumed_rates
    from finback.hardware.devices import probe
    from finback.planner.options import Options
    from finback.planner.preflight import usable

    described = assume(assumed)  # a bad entry is refused before the slow probe
    if names_devices(assumed):
        return described
    hardware = usable(probe(), Options())
    if hardware.gpus:
        from finback.hardware.bandwidth import with_bandwidths

        hardware = with_bandwidths(hardware, bus_only=True)
    return with_assumed_rates(hardware, assumed)


def _pulled(source: RepoPattern) -> str:
    from finback.weights.hub.cache import find_cached

    try:
        return "yes" if find_cached(source) else ""
    except ModelFileError:  # using the name says why
        return "?"


def _outlook(name: str, hardware: Hardware) -> tuple[str, str, str]:
    """Return a model's placement in brief, and its estimated decode and prefill speeds."""
    from finback.planner.options import Options
    from finback.planner.plan import plan
    from finback.planner.report.estimate import estimate_speed, format_speed
    from finback.weights.hub.sketch import sketch

    checkpoint = sketch(name)
    try:
        placement = plan(checkpoint, hardware, Options())
    except DeviceError:
        return "does not fit", "", ""
    weights = checkpoint.require(range(checkpoint.config.layers), embedding=True, head=True)
    brief = _in_brief(placement, sum(each.nbytes for each in weights) > hardware.host_free)
    if estimate := estimate_speed(checkpoint, {LOCAL: hardware}, placement):
        return brief, format_speed(estimate.decode.rate), format_speed(estimate.prefill.rate)
    return brief, "", ""


def _in_brief(placement: Placement, exceeds_ram: bool) -> str:
    stages = placement.stages
    text = f"{placement.mode} on {' + '.join(stage.device for stage in stages)}"
    hot, cold = sum(s.hot_experts for s in stages), sum(s.cold_experts for s in stages)
    if cold:
        text += f", {hot * 100 // (hot + cold)}% hot"
    if disk := sum(stage.disk_experts for stage in stages):
        text += f", {math.ceil(disk * 100 / (hot + cold))}% on disk"
    on_cpu = any(stage.device == "cpu" for stage in stages)
    return f"{text}, exceeds RAM" if on_cpu and exceeds_ram else text
