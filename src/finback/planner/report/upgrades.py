"""Finds the changes to one machine that would speed up decode, by planning with each."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from finback.core.errors import DeviceError, OptionError
from finback.core.placement import LOCAL, Placement
from finback.hardware.cards import PCIE_4_X16
from finback.hardware.devices import Hardware
from finback.planner.options import Options
from finback.planner.plan import plan
from finback.planner.report.estimate import MIN_GAIN, Estimate, estimate_speed
from finback.planner.report.rates import stage_rates
from finback.weights.checkpoint import Checkpoint

MAX_UPGRADES = 3
MAX_DOUBLED_BUS = 1.25 * PCIE_4_X16  # nothing on sale is twice as fast as a faster one


@dataclass(frozen=True)
class Upgrade:
    """A change, in words, and the speeds that it would bring."""

    change: str
    estimate: Estimate


def best_upgrades(
    checkpoint: Checkpoint, hardware: Hardware, options: Options, placement: Placement
) -> tuple[Upgrade, ...]:
    """Return the changes that gain more than a tenth, the best first.

    Leaving out a budget costs nothing, so if that helps, no hardware is suggested.
    """
    if (present := estimate_speed(checkpoint, {LOCAL: hardware}, placement)) is None:
        return ()
    free = [(change, hardware, lifted) for change, lifted in _without_budgets(options)]
    bought = [(change, better, options) for change, better in _doubled(hardware, placement)]
    for candidates in (free, bought):
        upgrades = []
        for change, machine, flags in candidates:
            with suppress(DeviceError, OptionError):
                placed = plan(checkpoint, machine, flags)
                estimate = estimate_speed(checkpoint, {LOCAL: machine}, placed)
                if estimate and estimate.decode.rate > MIN_GAIN * present.decode.rate:
                    upgrades.append(Upgrade(change, estimate))
        if upgrades:
            upgrades.sort(key=lambda each: -each.estimate.decode.rate)
            return tuple(upgrades[:MAX_UPGRADES])
    return ()


def _without_budgets(options: Options) -> Iterator[tuple[str, Options]]:
    if any(limit is not None for limit in options.gpu_limits):
        yield "leaving out --gpu-vram", replace(options, gpu_vram=None)
    limits = {"--host-ram": options.host_limit, "--pinned-ram": options.pinned_limit}
    if flags := [flag for flag, limit in limits.items() if limit is not None]:
        yield f"leaving out {' and '.join(flags)}", replace(options, host_ram=None, pinned_ram=None)


def _doubled(hardware: Hardware, placement: Placement) -> Iterator[tuple[str, Hardware]]:
    """Yield the machine with each of its resources doubled in turn."""
    by_stage = [(s.devices, each) for s in placement.stages if (each := stage_rates(hardware, s))]
    rates = {device: each for devices, each in by_stage for device in devices}
    used = [(gpu, rates[gpu.device]) for gpu in hardware.gpus if gpu.device in rates]
    if any(stage.hybrid for stage in placement.stages):
        yield "twice the RAM", replace(hardware, host_free=2 * hardware.host_free)
        larger = tuple(replace(gpu, free=2 * gpu.free, total=2 * gpu.total) for gpu, _ in used)
        yield "twice the GPU memory", replace(hardware, gpus=larger)
        yield "a disk twice as fast", replace(hardware, disk_bandwidth=2 * used[0][1].disk)
        if all(each.bus <= MAX_DOUBLED_BUS and not gpu.integrated for gpu, each in used):
            wider = tuple(replace(gpu, host_bandwidth=2 * each.bus) for gpu, each in used)
            yield "a bus twice as fast", replace(hardware, gpus=wider)
    faster = tuple(replace(gpu, bandwidth=2 * each.memory) for gpu, each in used)
    yield "GPU memory twice as fast", replace(hardware, gpus=faster)
