"""Pipeline parallelism: stages in a row, behind the interface of one.

Each lane has a thread that launches its stages' steps in order. A lane takes up its next step as
soon as it has handed one on, so a prompt's chunks and separate requests overlap across devices.
A stage in another process counts as a lane on the host.
"""

import itertools
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol

import torch

from finback.core.batch import LAST_SAMPLED, Batch, Span, SpanResult, without_restores
from finback.core.errors import EngineError
from finback.core.placement import ExpertReport
from finback.model.forward import HiddenStates
from finback.stage.interface import PendingSaves, Stage, StepFuture
from finback.stage.lane import Lane
from finback.stage.pipeline.boundary import Boundary, Transfer

MAX_TRANSFERS = 2  # in flight across a boundary; bounds the memory that a slow lane's queue takes

Launch = Future[torch.cuda.Event | None]
"""A lane's launch of one step. Its result is an event that follows the step on that lane."""


class Member(Stage, Protocol):
    """A stage that can be part of a pipeline."""

    @property
    def lane(self) -> Lane:
        """Where it takes and leaves its hidden states."""


@dataclass
class _InFlight:
    """A step on its way through the lanes. One lane's thread has it at a time."""

    batch: Batch
    # Waits for the next lane's input. None for the embedding, and after the head.
    activations: Callable[[], Transfer | None] | None
    # By slot: the step that samples the slot's `LAST_SAMPLED`, and the span's index in it.
    token_sources: dict[int, tuple["_InFlight", int]]
    results: Callable[[], list[SpanResult]] = list  # waits for the latest stage
    left_last_lane: Launch = field(default_factory=Future)

    def wait(self) -> list[SpanResult]:
        self.left_last_lane.result()
        return self.results()

    def read_tokens(self) -> None:
        """Replace each `LAST_SAMPLED` that another lane samples. Waits for only those steps."""
        sources, self.token_sources = self.token_sources, {}
        results: dict[int, list[SpanResult]] = {}
        batch = list(self.batch)
        for place, span in enumerate(batch):
            if span.slot in sources:
                source, index = sources[span.slot]
                if id(source) not in results:
                    results[id(source)] = source.wait()
                sampled = results[id(source)][index].tokens
                # After a failed sample the engine discards this step, so any token will do.
                token = sampled[-1].id if sampled else 0
                batch[place] = replace(span, tokens=(token, *span.tokens[1:]))
        self.batch = batch


class _LaneWorker:
    """The stages of one lane, and the thread that launches them."""

    def __init__(self, stages: Sequence[Member]) -> None:
        self.stages = stages
        self.lane = stages[0].lane
        self.inbound: Boundary | None = None
        self.outbound: Boundary | None = None
        self.following: _LaneWorker | None = None
        self.thread = ThreadPoolExecutor(1, "finback-lane")
        self._recent: deque[Launch] = deque(maxlen=MAX_TRANSFERS)

    def submit(self, step: _InFlight, saves: list[PendingSaves], before: Launch | None) -> Launch:
        """Queue a step, to be launched once the lane `before` has launched it."""
        room = self.following.room() if self.following else None
        self._recent.append(self.thread.submit(self._launch, step, saves, before, room))
        return self._recent[-1]

    def room(self) -> Launch | None:
        """The launch that must finish before this lane is handed another transfer."""
        return self._recent[0] if len(self._recent) == MAX_TRANSFERS else None

    def restore(self, span: Span) -> None:
        for stage in self.stages:
            stage.restore(span).result()

    def _launch(
        self, step: _InFlight, saves: list[PendingSaves], before: Launch | None, room: Launch | None
    ) -> torch.cuda.Event | None:
        if before:
            before.result()
        hidden = self._receive(step)
        step.read_tokens()
        for stage in self.stages:
            launched = stage.step(step.batch, hidden)
            hidden, step.results = launched.output, launched.wait
            saves += launched.saves
        if self.following is None:
            step.batch = without_restores(step.batch)
        self._hand_on(step, launched, room)
        return self.lane.mark()

    def _receive(self, step: _InFlight) -> HiddenStates | None:
        activations, step.activations = step.activations, None
        transfer = activations() if activations else None
        if transfer is None:
            return None
        return self.inbound.receive(transfer) if self.inbound else HiddenStates(transfer.values)

    def _hand_on(self, step: _InFlight, launched: StepFuture, room: Launch | None) -> None:
        if launched.output is None or self.outbound is None:
            # The next lane waits for a worker's reply, so that this one can send the next step.
            step.activations = partial(_as_transfer, replace(launched, saves=()))
            return
        if room and not room.exception() and (done := room.result()):
            done.synchronize()
        transfer = self.outbound.send(launched.output)
        step.activations = lambda: transfer


def _as_transfer(launched: StepFuture) -> Transfer | None:
    hidden = launched.hidden
    return None if hidden is None else Transfer(hidden.values, None)


class Pipeline:
    """Consecutive stages as one `Stage`, which owns them. One thread at a time may step it.

    With `host_ends`, as on a worker, hidden states enter and leave in host memory, and stay valid
    after later steps.
    """

    def __init__(self, stages: Sequence[Member], *, host_ends: bool = False) -> None:
        self._stages = list(stages)
        by_lane = itertools.groupby(stages, lambda stage: stage.lane)
        self._workers = [_LaneWorker(list(members)) for _, members in by_lane]
        for first, second in itertools.pairwise(self._workers):
            first.outbound = second.inbound = Boundary(first.lane, second.lane)
            first.following = second
        if host_ends:
            self._workers[0].inbound = Boundary(Lane("cpu"), stages[0].lane)
            self._workers[-1].outbound = Boundary(stages[-1].lane, Lane("cpu"))
        self._token_sources: dict[int, tuple[_InFlight, int]] = {}
        self._closed = False

    @property
    def stages(self) -> Sequence[Member]:
        return self._stages

    def step(
        self, batch: Batch, hidden: HiddenStates | None = None, *, background: bool = False
    ) -> StepFuture:
        if self._closed:
            raise EngineError("The model is closed.")
        entering = None if hidden is None else partial(Transfer, hidden.values, None)
        step = _InFlight(batch, entering, self._sources_for(batch))
        saves: list[PendingSaves] = []  # not in the step, which `_token_sources` keeps alive
        launch = None
        for worker in self._workers:
            launch = worker.submit(step, saves, launch)
        assert launch is not None
        step.left_last_lane = launch
        for index, span in enumerate(batch):
            if span.sampling:
                self._token_sources[span.slot] = step, index
        return StepFuture(step.wait, fetch_output=partial(self._output_of, step), saves=saves)

    def restore(self, span: Span) -> StepFuture:
        restores = [worker.thread.submit(worker.restore, span) for worker in self._workers]

        def wait() -> list[SpanResult]:
            for restore in restores:
                restore.result()
            return []

        return StepFuture(wait)

    def peak_bytes(self) -> int:
        """The peak of the fullest device."""
        return max(stage.peak_bytes() for stage in self._stages)

    def expert_report(self) -> ExpertReport:
        return sum((stage.expert_report() for stage in self._stages), ExpertReport())

    def close(self) -> None:
        self._closed = True
        for worker in self._workers:
            worker.thread.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.thread.shutdown()
        self._token_sources = {}
        with ExitStack() as closing:
            for stage in self._stages:
                closing.callback(stage.close)

    def _sources_for(self, batch: Batch) -> dict[int, tuple[_InFlight, int]]:
        if len(self._workers) == 1:  # a sampled token reaches the next step on the device
            return {}
        slots = [span.slot for span in batch if LAST_SAMPLED in span.tokens[:1]]
        return {slot: self._token_sources[slot] for slot in slots}

    def _output_of(self, step: _InFlight) -> HiddenStates | None:
        step.left_last_lane.result()
        transfer = step.activations() if step.activations else None
        if transfer is None:
            return None
        boundary = self._workers[-1].outbound
        return boundary.receive(transfer) if boundary else HiddenStates(transfer.values)
