"""Estimates one sequence's decode and prefill speeds, and says what limits each."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from finback.core.placement import Placement, StagePlacement
from finback.core.units import GB
from finback.hardware.devices import Hardware
from finback.ops.backend import BACKENDS
from finback.planner.report import calibration
from finback.planner.report.rates import Rates, stage_rates
from finback.planner.report.stage_time import (
    Resource,
    Times,
    Workload,
    chunk_times,
    decode_times,
    slowest,
)
from finback.weights.checkpoint import Checkpoint

PROMPT_TOKENS = 8192  # of the prompt whose prefill is estimated
MIN_GAIN = 1.1  # a smaller one is within the estimate's error, and is not suggested

_Stages = Sequence[tuple[StagePlacement, Rates]]


@dataclass(frozen=True)
class Speed:
    """An estimated rate, and the resource that takes the most of its time."""

    rate: float  # tokens a second
    bottleneck: Resource


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """A placement's estimated speeds for one sequence, with the assumptions behind them."""

    decode: Speed
    prefill: Speed
    assumptions: tuple[str, ...]


def estimate_speed(
    checkpoint: Checkpoint,
    nodes: Mapping[str, Hardware],
    placement: Placement,
    activation_bits: int = 32,
) -> Estimate | None:
    """Estimate both speeds, or return None unless every stage runs GPU kernels."""
    stages = [
        (stage, rates)
        for stage in placement.stages
        if (rates := stage_rates(nodes[stage.node], stage))
    ]
    if len(stages) < len(placement.stages):
        return None
    config, capacity, work = checkpoint.config, placement.capacity, Workload.of(checkpoint)
    decode = _decode(work, stages)
    hidden_bytes = config.hc_mult * config.hidden_size * activation_bits // 8
    prompt = min(PROMPT_TOKENS, capacity.ctx)
    return Estimate(
        decode=decode,
        prefill=_prefill(work, stages, prompt, capacity.chunk, hidden_bytes),
        assumptions=_assumptions(work, stages),
    )


def token_seconds(work: Workload, hardware: Hardware, stage: StagePlacement) -> float:
    """Estimate the time that one decoded token spends in a stage, on any backend.

    Layers are shared out by it, so it leaves out the CPU's help, from which no long prompt gains.
    """
    if rates := stage_rates(hardware, stage):
        return sum(decode_times(work, rates, replace(stage, cpu_assists=False)).values())
    return work.token_bytes(stage) / BACKENDS[stage.backend].host_bandwidth


def _decode(work: Workload, stages: _Stages) -> Speed:
    nodes = [stage.node for stage, _ in stages]
    crossings = sum(before != after for before, after in pairwise([*nodes, nodes[0]]))
    parts = [decode_times(work, rates, stage) for stage, rates in stages]
    return _speed(1, _total([*parts, {"network": crossings * calibration.CROSSING_SECONDS}]))


def _prefill(work: Workload, stages: _Stages, prompt: int, chunk: int, hidden_bytes: int) -> Speed:
    """The first chunk passes through every device, and the others follow at the slowest's pace."""
    chunks = -(-prompt // chunk)
    tokens = prompt // chunks
    by_device: dict[str, list[Times]] = defaultdict(list)
    for stage, rates in stages:
        by_device[stage.label].append(chunk_times(work, rates, stage, tokens))
    links: list[Times] = [
        {"network": tokens * hidden_bytes / calibration.NETWORK_BANDWIDTH}
        for (before, _), (after, _) in pairwise(stages)
        if before.node != after.node and after.layers
    ]
    parts = [*map(_total, by_device.values()), *links]
    pace = max(parts, key=lambda times: sum(times.values()))
    later = {resource: (chunks - 1) * seconds for resource, seconds in pace.items()}
    return _speed(chunks * tokens, _total([*parts, later]))


def _total(parts: Iterable[Times]) -> Times:
    total: Times = defaultdict(float)
    for times in parts:
        for resource, seconds in times.items():
            total[resource] += seconds
    return total


def _speed(tokens: int, times: Times) -> Speed:
    return Speed(tokens / sum(times.values()), slowest(times))


def _assumptions(work: Workload, stages: _Stages) -> tuple[str, ...]:
    """Name the rates that the estimates depend on."""
    rates = {
        "GPU memory at {} GB/s": [r.memory / GB for _, r in stages],
        "{} TFLOPS": [r.flops / 1e12 for _, r in stages],
        "a bus of {} GB/s": [r.bus / GB for stage, r in stages if stage.hybrid or stage.peers],
        "a disk of {} GB/s": [
            r.disk / GB for s, r in stages if s.disk_experts or work.disk_rows(s)
        ],
        "experts on the CPU at {} GB/s": [r.cpu / GB for stage, r in stages if stage.cpu_assists],
    }
    assumptions = [
        text.format(" and ".join(dict.fromkeys(map(_format_rate, values))))
        for text, values in rates.items()
        if values
    ]
    if any(stage.hybrid for stage, _ in stages):
        assumptions.append("experts used as unevenly as in real code")
    if len({stage.node for stage, _ in stages}) > 1:
        assumptions.append(f"a network of {8 * calibration.NETWORK_BANDWIDTH / GB:g} Gb/s")
    return tuple(assumptions)


def format_speed(rate: float) -> str:
    """Write an estimated rate with two digits, which is all that it deserves."""
    return _format_rate(float(f"{rate:.2g}"))


def _format_rate(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 9.95 else f"{rate:.2g}"
