"""Brings a stage to each depth, and profiles a prefill chunk and decode steps there.

It drives the stage past the engine, over slots and pages that the prefix cache may count on. So it
is the last use of a model, and closes it.
"""

import random
import statistics
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import cast

from finback.api import Model
from finback.api.private import take_stage
from finback.core.batch import Batch, Span, pages_for
from finback.core.errors import DeviceMemoryError
from finback.core.sampling import Sampling
from finback.ops.interface import Ops
from finback.profiling.limits import measure_limits
from finback.profiling.report import Kind, StageTimes, StepTimes, TimingReport
from finback.profiling.timing import TimedOps
from finback.profiling.work import Formulas
from finback.stage.local import LocalStage
from finback.stage.memory import is_out_of_memory
from finback.stage.pipeline.pipeline import Pipeline

DECODE_STEPS = 9


def profile_and_close(
    model: Model, depths: Sequence[int], seq_counts: Sequence[int]
) -> TimingReport:
    """Profile each depth with each number of sequences, then close the model.

    The model must be idle and all in this process, and each pair must pass `rates.check_fits`.
    """
    try:
        with model:
            driver = _Driver(model)
            left_out = driver.left_out()
            steps = [step for depth in depths for step in driver.profile(depth, seq_counts)]
        devices = dict.fromkeys(stage.device for stage in model.placement.stages)
        limits = {device: measure_limits(device) for device in devices}
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise DeviceMemoryError("Memory ran out while profiling. Try fewer --streams.") from None
    return TimingReport(limits, steps, left_out)


class _Driver:
    """Feeds a model's stages with steps of random tokens, in place of the engine."""

    def __init__(self, model: Model) -> None:
        self._stage = take_stage(model)
        members = self._stage.stages if isinstance(self._stage, Pipeline) else [self._stage]
        self._members = [member for member in members if isinstance(member, LocalStage)]
        if len(self._members) != sum(len(stage.devices) for stage in model.placement.stages):
            raise ValueError("only stages in this process can be profiled")
        self._placement = model.placement
        self._vocab = len(model.vocabulary.tokens)
        self._rng = random.Random(0)

    def profile(self, depth: int, seq_counts: Sequence[int]) -> list[StepTimes]:
        """Profile the chunk that ends at `depth`, then a decode of each number of sequences."""
        chunk, pages = self._placement.capacity.chunk, pages_for(depth + 1)
        owned = [tuple(range(s * pages, (s + 1) * pages)) for s in range(max(seq_counts))]

        def span(slot: int, start: int, end: int) -> Span:
            tokens = self._rng.choices(range(self._vocab), k=end - start)
            sampling = Sampling(temperature=1.0, seed=slot) if end >= depth else None
            return Span(slot=slot, start=start, tokens=tokens, pages=owned[slot], sampling=sampling)

        def decode(num_seqs: int) -> Batch:
            return [span(slot, depth, depth + 1) for slot in range(num_seqs)]

        for end in reversed(range(depth, 0, -chunk)):
            batch = [span(0, max(end - chunk, 0), end)]
            seconds = self._seconds(batch)
        steps = [self._observe("prefill", depth, batch, seconds)]

        for member in self._members:
            _copy_first_sequence(member, len(owned), pages)
        for num_seqs in seq_counts:
            # Each step has other tokens, or a cache of experts would never miss.
            batches = [decode(num_seqs) for _ in range(DECODE_STEPS)]
            seconds = statistics.median(map(self._seconds, batches))
            steps.append(self._observe("decode", depth, decode(num_seqs), seconds))
        return steps

    def left_out(self) -> list[str]:
        """The work of a real step that no op's time includes."""
        parts = {
            "the host's work and the small tensor operations between ops": True,
            "the copies between stages": len(self._members) > 1,
            "the wait for cold experts": any(stage.hybrid for stage in self._placement.stages),
            "keeping the drafter's state": any(each.runner.proposer for each in self._members),
        }
        return [part for part, applies in parts.items() if applies]

    def _seconds(self, batch: Batch) -> float:
        begun = time.perf_counter()
        self._stage.step(batch).result()
        return time.perf_counter() - begun

    def _observe(self, kind: Kind, depth: int, batch: Batch, step_s: float) -> StepTimes:
        """Run one step through `TimedOps`. `step_s` is the time of a like step without them."""
        tokens = sum(len(span.tokens) for span in batch)
        timers = []
        with ExitStack() as observing:
            for member in self._members:
                runner = member.runner
                formulas, replay = Formulas(runner.model, batch), runner.replays(tokens)
                timers.append(TimedOps(runner.model.ops, formulas, member.lane, replay=replay))
                observing.enter_context(runner.through(cast(Ops, timers[-1])))
            self._stage.step(batch).result()
        stages = [
            StageTimes(place.device, place.layers, sorted(timer.times(), key=lambda o: -o.seconds))
            for place, timer in zip(self._placement.stages, timers, strict=True)
        ]
        return StepTimes(
            kind=kind, depth=depth, num_seqs=len(batch), tokens=tokens, step_s=step_s, stages=stages
        )


def _copy_first_sequence(stage: LocalStage, num_seqs: int, pages: int) -> None:
    """Copy the first sequence's KV cache to the others, which is far quicker than prefill."""
    with stage.lane.current():
        for cache in stage.runner.model.kv_cache.layers.values():
            parts = [(cache.window, 1)]
            for compressor in filter(None, (cache.compressed_kv, cache.keys)):
                parts += [(compressor.values, 1), (compressor.gates, 1)]
                parts += [(compressor.paged.values, pages), (compressor.paged.exponents, pages)]
            for tensor, each in parts:
                runs = tensor[: num_seqs * each].unflatten(0, (num_seqs, each))
                runs[1:] = runs[0]
