"""Pipeline parallelism: one or more consecutive stages, behind the interface of one.

Each lane has a thread that launches its stages' steps. A lane takes up its next step as soon as it
has handed one on, so a prompt's chunks and separate requests overlap across devices. A stage in
another process counts as a lane on the host.

Hidden states go forward from lane to lane, and the head's outcomes go back to every lane. Both are
queued copies that follow events, or come through a latch, so a decode step is launched on all lanes
before the token that it runs has been sampled.
"""

import itertools
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial

from finback.core.batch import Batch, Span, SpanResult
from finback.core.errors import EngineError
from finback.core.placement import ExpertReport
from finback.model.forward import HiddenStates
from finback.stage.interface import StageHealth, StepFuture
from finback.stage.lane import Lane
from finback.stage.pipeline.boundary import Boundary, Transfer
from finback.stage.pipeline.interface import PipelineStage
from finback.stage.pipeline.lane_stages import Handoff, InFlight, LaneStages, Shapes


class Pipeline:
    """Consecutive stages as one `Stage`, which owns them. One thread at a time may step it.

    `shapes` are for one that is part of a cluster. With `host_ends`, as on a worker, hidden states
    enter and leave in host memory, and stay valid after later steps.
    """

    def __init__(
        self,
        stages: Sequence[PipelineStage],
        *,
        shapes: Shapes | None = None,
        host_ends: bool = False,
    ) -> None:
        self._stages = list(stages)
        self._lanes: list[LaneStages] = []
        self._steps = itertools.count()
        # By slot: the number and the outcomes of the last step that sampled for it.
        self._last_sampled: dict[int, tuple[int, Handoff]] = {}
        self._closed = False
        try:
            for _, on_lane in itertools.groupby(stages, lambda stage: stage.lane):
                self._lanes.append(LaneStages(list(on_lane), shapes))
            self._connect(host_ends)
        except BaseException:
            self._stop_lanes()
            raise

    @property
    def stages(self) -> Sequence[PipelineStage]:
        return self._stages

    @property
    def failure(self) -> str | None:
        return next(filter(None, (stage.failure for stage in self._stages)), None)

    def step(
        self, batch: Batch, hidden: HiddenStates | None = None, *, background: bool = False
    ) -> StepFuture:
        entering = None
        if hidden is not None:
            entering = Handoff()
            entering.settle(Transfer(hidden.values, None))
        return self.step_ahead(batch, entering, None, background=background)

    def step_ahead(
        self,
        batch: Batch,
        hidden: Handoff | None,
        outcomes: Handoff | None,
        *,
        background: bool,
        room: Future[None] | None = None,
    ) -> StepFuture:
        """Launch a step whose inputs may be yet to come. `outcomes` are from a head elsewhere.

        The last lane starts a background step only once the caller has `room` for its output.
        """
        if self._closed:
            raise EngineError("The model is closed.")
        last = self._lanes[-1]
        if last.shares_outcomes:
            sources = [self._last_sampled[span.slot] for span in batch if span.runs_ahead]
            # The head's table after one step also holds the outcomes of all earlier ones.
            outcomes = max(sources, key=lambda source: source[0])[1] if sources else None
        step = InFlight()
        for each, following in itertools.pairwise(self._lanes):
            # Only a GPU's transfers are held back. A worker needs a step for each of its devices.
            taken = following.room if each.lane.cuda_stream else None
            hidden = each.submit(batch, step, hidden, outcomes, taken, background=background)
        hidden = last.submit(batch, step, hidden, outcomes, room, background=background)
        if last.shares_outcomes and not background:
            source = next(self._steps), hidden
            self._last_sampled |= {span.slot: source for span in batch if span.sampling}
        return StepFuture(
            partial(self._results, step, hidden),
            partial(_is_done, step, hidden),
            fetch_output=None if last.has_head else partial(self._output, hidden),
            saves=step.saves,
        )

    def restore(self, span: Span, *, background: bool = False) -> StepFuture:
        restores = [each.restore(span, background=background) for each in self._lanes]

        def wait() -> list[SpanResult]:
            for restore in restores:
                restore.result()
            return []

        return StepFuture(wait, lambda: all(map(Future.done, restores)))

    def check(self) -> None:
        """Raise `EngineError` if a stage has failed, even between steps."""
        if failure := self.failure:
            raise EngineError(failure)

    def peak_bytes(self) -> int:
        """The peak of the fullest device."""
        return max(stage.peak_bytes() for stage in self._stages)

    def health(self) -> tuple[StageHealth, ...]:
        return tuple(
            StageHealth(not (self._closed or stage.failure), stage.peak_bytes())
            for stage in self._stages
        )

    def expert_report(self) -> ExpertReport:
        return sum((stage.expert_report() for stage in self._stages), ExpertReport())

    def close(self) -> None:
        self._closed = True
        self._stop_lanes()
        self._last_sampled = {}
        with ExitStack() as closing:
            for stage in self._stages:
                closing.callback(stage.close)

    def _connect(self, host_ends: bool) -> None:
        first, last, host = self._lanes[0], self._lanes[-1], Lane("cpu")
        for sender, receiver in itertools.pairwise(self._lanes):
            sender.outbound = receiver.inbound = Boundary(sender.lane, receiver.lane)
        if host_ends:
            first.inbound, last.outbound = Boundary(host, first.lane), Boundary(last.lane, host)
        last.shares_outcomes = last.has_head and len(self._lanes) > 1
        for each in self._lanes:
            if not each.has_head:
                each.returning = Boundary(host, each.lane)

    def _stop_lanes(self) -> None:
        for each in self._lanes:
            each.stop()
        for each in self._lanes:
            each.join()

    def _output(self, handoff: Handoff) -> HiddenStates | None:
        transfer, boundary = handoff.product.result(), self._lanes[-1].outbound
        if transfer is None:
            return None
        return HiddenStates(boundary.receive(transfer) if boundary else transfer.values)

    def _results(self, step: InFlight, last: Handoff) -> list[SpanResult]:
        assert last.launched is not None
        last.launched.result()
        results = step.results()
        for latched in step.latched:
            latched.result()
        self.check()
        return results


def _is_done(step: InFlight, last: Handoff) -> bool:
    return last.product.done() and (last.product.exception() is not None or step.done())
