"""Probe, plan and check: all that happens between reading a header and loading weights."""

import itertools
import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import TypeVar

from finback.core.errors import DeviceError, DeviceMemoryError
from finback.core.placement import LOCAL, Capacity, LayerRange, Placement, StagePlacement
from finback.doctor import checks
from finback.doctor.install import probe_drivers, probe_toolchain, probe_torch
from finback.hardware import disk
from finback.hardware.assumed import with_assumed_rates
from finback.hardware.devices import Gpu, Hardware, probe
from finback.ops.backend import BACKENDS
from finback.planner.options import Options
from finback.planner.plan import plan
from finback.planner.report.estimate import estimate_speed
from finback.planner.report.replicas import find_replicas
from finback.planner.report.summary import Report
from finback.planner.report.upgrades import best_upgrades
from finback.weights.checkpoint import Checkpoint

_log = logging.getLogger(__name__)

Loaded = TypeVar("Loaded")


def place(
    checkpoint: Checkpoint,
    options: Options,
    layer_range: LayerRange | None = None,
    capacity: Capacity | None = None,
) -> Report:
    """Probe this machine and plan for it.

    If the install cannot run the plan, this raises a `DeviceError` that names the fix.
    """
    hardware, placement = _probe_and_plan(checkpoint, options, layer_range, capacity)
    estimate = None if layer_range else estimate_speed(checkpoint, {LOCAL: hardware}, placement)
    return Report(placement, estimate)


def advise(checkpoint: Checkpoint, options: Options, assumed_rates: Sequence[str] = ()) -> Report:
    """Plan as `place` does, but time the bus and the disk if they matter, and find upgrades."""
    hardware, placement = _probe_and_plan(checkpoint, options, None, None)
    if any(stage.hybrid for stage in placement.stages):
        from finback.hardware.bandwidth import with_bandwidths  # imports torch

        hardware = with_bandwidths(hardware, bus_only=True)
    if checkpoint.files and any(stage.disk_experts for stage in placement.stages):
        largest = max(checkpoint.files, key=lambda file: file.stat().st_size)
        hardware = replace(hardware, disk_bandwidth=disk.read_bandwidth(largest))
    return place_on(checkpoint, with_assumed_rates(hardware, assumed_rates), options)


def place_on(checkpoint: Checkpoint, hardware: Hardware, options: Options) -> Report:
    """Plan for the given hardware, without probing this machine or checking its install."""
    placement = plan(checkpoint, hardware, options)
    estimate = estimate_speed(checkpoint, {LOCAL: hardware}, placement)
    upgrades = best_upgrades(checkpoint, hardware, options, placement)
    replicas = find_replicas(checkpoint, {LOCAL: hardware}, options, placement.capacity)
    return Report(placement, estimate, upgrades, replicas=replicas)


def load_or_plan_again(
    load: Callable[[Placement], Loaded], placement: Placement, plan_again: Callable[[], Placement]
) -> Loaded:
    """Load a placement, and plan once more if another program has taken the memory meanwhile."""
    try:
        return load(placement)
    except DeviceMemoryError:
        pass  # measure again only once the traceback has let go of what it holds
    placement = plan_again()
    _log.warning("Memory ran out while loading. Planned again: %s", placement.reason)
    return load(placement)


def usable(hardware: Hardware, options: Options) -> Hardware:
    """Drop the GPUs that cannot run the model, unless they were named or none would be left."""
    if options.named_devices or len(hardware.gpus) < 2:
        return hardware
    kernels = options.backend is None or BACKENDS[options.backend].gpu_kernels
    problems = {
        gpu: [f for f in _check_gpu(gpu, kernels=kernels) if f.fix] for gpu in hardware.gpus
    }
    if all(problems.values()):
        return hardware
    for finding in itertools.chain(*problems.values()):
        _log.warning("Leaving out a GPU: %s", finding.summary)
    return replace(hardware, gpus=tuple(gpu for gpu in hardware.gpus if not problems[gpu]))


def _probe_and_plan(
    checkpoint: Checkpoint,
    options: Options,
    layer_range: LayerRange | None,
    capacity: Capacity | None,
) -> tuple[Hardware, Placement]:
    named = options.named_devices
    wants_gpu = set(named) != {"cpu"}
    hardware = probe(named, checkpoint.pinnable_files)
    if wants_gpu and not hardware.gpus:
        findings = checks.check_missing_gpus(probe_torch(), probe_drivers())
        if named:
            _raise_or_warn(findings)
        for finding in findings:
            _log.warning("Running on the CPU. %s To choose the CPU, pass --devices cpu.", finding)
    hardware = usable(hardware, options)
    placement = plan(checkpoint, hardware, options, layer_range, capacity)
    # Every GPU has the same toolchain, whose findings are wanted once.
    findings = [each for stage in placement.stages for each in _check_stage(stage, hardware)]
    _raise_or_warn(dict.fromkeys(findings))
    return hardware, placement


def _check_gpu(gpu: Gpu, *, kernels: bool) -> list[checks.Finding]:
    if kernels:
        return checks.check_gpu(gpu, probe_torch(), probe_toolchain())
    return checks.check_architecture(gpu, probe_torch())


def _check_stage(stage: StagePlacement, hardware: Hardware) -> list[checks.Finding]:
    gpu = hardware.gpu(stage.device)
    kernels = BACKENDS[stage.backend].gpu_kernels
    findings = _check_gpu(gpu, kernels=kernels) if gpu else []
    if kernels:
        findings += checks.check_toolchain(probe_toolchain(), on_gpu=gpu is not None)
    return findings


def _raise_or_warn(findings: Collection[checks.Finding]) -> None:
    """Raise a `DeviceError` for the findings that stop a load, or else log the cautions."""
    if problems := [str(finding) for finding in findings if finding.fix]:
        raise DeviceError("\n".join(problems))
    for finding in findings:
        if finding.caution:
            _log.warning("%s", finding)
