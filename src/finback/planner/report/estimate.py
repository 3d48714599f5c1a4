"""Estimates one sequence's decode and prefill speeds, and says what limits each."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from finback.core.batch import page_start
from finback.core.config import Config
from finback.core.decoder_skip import shape_span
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
SKIPPING_PROMPT_TOKENS = 32768  # for V4.1, which skips nothing of a prompt that one chunk holds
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


@dataclass(frozen=True)
class _Chunks:
    """So many equal chunks of a prompt, with the time of one on each device and link in turn."""

    count: int
    parts: list[Times]

    def through(self, which: slice) -> Times:
        """The time through some parts: one chunk's in each, and the others' in the slowest."""
        parts = self.parts[which]
        pace = max(parts, key=_seconds)
        later = {resource: (self.count - 1) * seconds for resource, seconds in pace.items()}
        return _total([*parts, later])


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
    prompt = min(SKIPPING_PROMPT_TOKENS if config.decoder else PROMPT_TOKENS, capacity.ctx)
    skipped = skipped_tokens(config, prompt, capacity.chunk)
    whole = _chunks(work, stages, prompt - skipped, capacity.chunk, hidden_bytes)
    assumptions = _assumptions(work, stages)
    if skipped:
        first = _chunks(work, stages, skipped, capacity.chunk, hidden_bytes, config.decoder.start)
        times = _in_turn(first, whole)
        assumptions += (f"a prompt of {prompt:,} tokens of which {skipped:,} skip the decoder",)
    else:
        times = whole.through(slice(None))
    return Estimate(decode=decode, prefill=_speed(prompt, times), assumptions=assumptions)


def skipped_tokens(config: Config, prompt: int, chunk: int) -> int:
    """Count a lone prompt's tokens that skip the decoder, with one snapshot, at its last page."""
    lead, snapshot = config.decoder_lead, page_start(prompt - 1)

    def next_wanted(position: int) -> int:
        return snapshot if position < snapshot else prompt

    start = skipped = 0
    while lead and start < prompt:
        most = min(chunk, prompt - start)
        count, skips = shape_span(lead, start, most, next_wanted, fits_a_step=prompt <= chunk)
        start, skipped = start + count, skipped + skips * count
    return skipped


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


def _chunks(
    work: Workload,
    stages: _Stages,
    tokens: int,
    chunk: int,
    hidden_bytes: int,
    end: int | None = None,
) -> _Chunks:
    """Divide some tokens into equal chunks, which run the layers before `end`, or all."""
    count = -(-tokens // chunk)
    size = tokens / count
    parts: dict[str | int, Times] = {}
    for index, (stage, rates) in enumerate(stages):
        if index and stage.layers and stage.node != stages[index - 1][0].node:
            parts[index] = {"network": size * hidden_bytes / calibration.NETWORK_BANDWIDTH}
        times = chunk_times(work, rates, stage if end is None else _up_to(stage, end), size)
        parts[stage.label] = _total([parts.get(stage.label, {}), times])
    return _Chunks(count, list(parts.values()))


def _up_to(stage: StagePlacement, end: int) -> StagePlacement:
    """Return the stage without its layers from `end` on."""
    layers = stage.layers[: max(end - stage.layers.start, 0)]
    unpinned = stage.unpinned_layers * len(layers) // max(len(stage.layers), 1)
    return replace(stage, layers=layers, unpinned_layers=unpinned)


def _in_turn(first: _Chunks, second: _Chunks) -> Times:
    """The time of two runs of chunks, of which the second enters a part as the first leaves it."""
    handovers = (
        _total([first.through(slice(index + 1)), second.through(slice(index, None))])
        for index in range(len(first.parts))
    )
    return max(handovers, key=_seconds)


def _seconds(times: Times) -> float:
    return sum(times.values())


def _total(parts: Iterable[Times]) -> Times:
    total: Times = defaultdict(float)
    for times in parts:
        for resource, seconds in times.items():
            total[resource] += seconds
    return total


def _speed(tokens: int, times: Times) -> Speed:
    return Speed(tokens / _seconds(times), slowest(times))


def _assumptions(work: Workload, stages: _Stages) -> tuple[str, ...]:
    """Name the rates that the estimates depend on."""
    rates = {
        "GPU memory at {} GB/s": [r.memory / GB for _, r in stages],
        "{} TFLOPS": [r.flops / 1e12 for _, r in stages],
        "a bus of {} GB/s": [r.bus / GB for stage, r in stages if stage.hybrid or stage.followers],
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
