"""Stages in a row, behind the interface of one.

Each lane has a thread that launches its stages' steps in order. A lane takes up its next step as
soon as it has handed one on, so a prompt's chunks and separate requests overlap across devices.
A stage in another process counts as a lane on the host.
"""

import itertools
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch

from finback.core.batch import LAST_SAMPLED, Batch, Span, SpanResult, without_restores
from finback.core.errors import EngineError
from finback.core.placement import ExpertReport
from finback.model.forward import HiddenStates
from finback.stage.interface import Stage, StepFuture
from finback.stage.kv_transfer.transfer import Savings, SavingStep
from finback.stage.lane import Lane
from finback.stage.local import LocalStage
from finback.stage.pipeline.boundary import Boundary, Parcel

PARCELS_IN_FLIGHT = 2  # across a boundary; bounds the memory that a slow lane's queue takes


class Member(Stage, Protocol):
    @property
    def lane(self) -> Lane:
        """Where it takes and leaves its streams."""


@dataclass
class _Passage:
    """A step on its way through the lanes. Each lane's thread has it in turn."""

    batch: Batch
    cargo: HiddenStates | Parcel | None
    samplers: dict[int, tuple["_PipelinedStep", int]]  # by slot: who draws its LAST_SAMPLED
    launched: StepFuture | None = None  # of the latest stage, until its streams are a parcel


@dataclass(frozen=True)
class _PipelinedStep:
    passage: _Passage
    left_last_lane: Future[torch.cuda.Event | None]
    exit: Boundary | None  # to the host

    @property
    def hidden(self) -> HiddenStates | None:
        if launched := self._launched():
            return launched.hidden
        assert self.exit is not None
        assert isinstance(self.passage.cargo, Parcel)
        return self.exit.receive(self.passage.cargo)

    def result(self) -> list[SpanResult]:
        launched = self._launched()
        return launched.result() if launched else [SpanResult()] * len(self.passage.batch)

    def _launched(self) -> StepFuture | None:
        self.left_last_lane.result()
        return self.passage.launched


@dataclass
class _Leg:
    """The stages of one lane."""

    stages: list[Member]
    inbound: Boundary | None = None
    outbound: Boundary | None = None
    last: bool = False
    thread: ThreadPoolExecutor = field(
        default_factory=lambda: ThreadPoolExecutor(1, "finback-lane")
    )
    recent: deque[Future[torch.cuda.Event | None]] = field(
        default_factory=lambda: deque(maxlen=PARCELS_IN_FLIGHT)
    )

    def run(
        self,
        passage: _Passage,
        savings: list[Savings],
        before: Future[torch.cuda.Event | None] | None,
        room: Future[torch.cuda.Event | None] | None,
    ) -> torch.cuda.Event | None:
        """Launch after the lane `before` has, and hand on once the next lane has made `room`."""
        if before:
            before.result()
        hidden, passage.cargo = passage.cargo, None
        if hidden is None and passage.launched:  # a remote stage's, which come only now
            hidden = passage.launched.hidden
        if self.inbound and isinstance(hidden, HiddenStates):
            hidden = Parcel(hidden.values, None)
        if isinstance(hidden, Parcel):
            assert self.inbound is not None
            hidden = self.inbound.receive(hidden)
        passage.batch = _with_tokens_read(passage)
        for stage in self.stages:
            passage.launched = stage.step(passage.batch, hidden)
            if isinstance(passage.launched, SavingStep):
                savings += passage.launched.savings
                passage.launched = passage.launched.step
            # To wait for a remote stage here would keep its next step from being sent.
            hidden = passage.launched.hidden if isinstance(stage, LocalStage) else None
        if self.last:
            passage.batch = without_restores(passage.batch)
        if self.outbound and hidden:
            if room and not room.exception() and (done := room.result()):
                done.synchronize()
            passage.cargo, passage.launched = self.outbound.send(hidden), None
        return self.stages[0].lane.mark()

    def restore(self, span: Span) -> None:
        for stage in self.stages:
            assert isinstance(stage, LocalStage)
            stage.restore(span)


@dataclass(frozen=True)
class _Restoring:
    legs: list[Future[None]]
    hidden = None

    def result(self) -> list[SpanResult]:
        for leg in self.legs:
            leg.result()
        return []


class Pipeline:
    """Owns its stages. `step` may be called from one thread at a time.

    With `host_ends`, streams enter and leave in host memory, and stay valid after later steps.
    """

    def __init__(self, stages: Sequence[Member], *, host_ends: bool = False) -> None:
        self._stages = list(stages)
        self._legs = [_Leg(list(run)) for _, run in itertools.groupby(stages, lambda s: s.lane)]
        self._legs[-1].last = True
        for first, second in itertools.pairwise(self._legs):
            first.outbound = second.inbound = Boundary(first.stages[0].lane, second.stages[0].lane)
        if host_ends:
            self._legs[0].inbound = Boundary(Lane("cpu"), stages[0].lane)
            self._legs[-1].outbound = Boundary(stages[-1].lane, Lane("cpu"))
        self._samplers: dict[int, tuple[_PipelinedStep, int]] = {}
        self._closed = False

    @property
    def stages(self) -> Sequence[Member]:
        return self._stages

    def step(self, batch: Batch, hidden: HiddenStates | None = None) -> StepFuture:
        if self._closed:
            raise EngineError("The model is closed.")
        # Within one lane a sampled token reaches the next step on the device.
        waiting = [s.slot for s in batch if len(self._legs) > 1 and LAST_SAMPLED in s.tokens[:1]]
        passage = _Passage(batch, hidden, {slot: self._samplers[slot] for slot in waiting})
        before = None
        savings: list[Savings] = []  # not in the passage, which `_samplers` keeps alive
        for leg, following in itertools.zip_longest(self._legs, self._legs[1:]):
            full = following and len(following.recent) == PARCELS_IN_FLIGHT
            before = leg.thread.submit(
                leg.run, passage, savings, before, following.recent[0] if full else None
            )
            leg.recent.append(before)
        assert before is not None
        step = _PipelinedStep(passage, before, self._legs[-1].outbound)
        self._samplers |= {span.slot: (step, i) for i, span in enumerate(batch) if span.sampling}
        return SavingStep(step, savings) if any(span.saves for span in batch) else step

    def restore(self, span: Span) -> StepFuture:
        """A step of no spans that applies this one's restore. All stages must be local."""
        return _Restoring([leg.thread.submit(leg.restore, span) for leg in self._legs])

    def peak_bytes(self) -> int:
        """On the fullest device."""
        return max(stage.peak_bytes() for stage in self._stages)

    def expert_report(self) -> ExpertReport:
        return sum((stage.expert_report() for stage in self._stages), ExpertReport())

    def close(self) -> None:
        self._closed = True
        for leg in self._legs:
            leg.thread.shutdown(wait=False, cancel_futures=True)
        for leg in self._legs:
            leg.thread.shutdown()
        self._samplers = {}
        with ExitStack() as closing:
            for stage in self._stages:
                closing.callback(stage.close)


def _with_tokens_read(passage: _Passage) -> Batch:
    """Waits for the steps that sample this one's tokens, and for no others."""
    samplers, passage.samplers = passage.samplers, {}
    steps = {id(step): step for step, _ in samplers.values()}
    results = {key: step.result() for key, step in steps.items()}
    batch = list(passage.batch)
    for row, span in enumerate(batch):
        if span.slot in samplers:
            step, index = samplers[span.slot]
            drawn = results[id(step)][index].tokens
            # After a failed draw the engine discards this step, so any token will do.
            batch[row] = replace(span, tokens=(drawn[-1].id if drawn else 0, *span.tokens[1:]))
    return batch
