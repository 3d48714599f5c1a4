"""One lane's part in a pipeline's step: take the inputs, launch its stages, hand on the product."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from finback.core.batch import Batch, Span, SpanResult
from finback.core.pausable import Pausable
from finback.model.forward import HiddenStates
from finback.ops.operands import Interleaving
from finback.stage.interface import PendingSaves, StepFuture
from finback.stage.pipeline.boundary import Boundary, Transfer
from finback.stage.pipeline.footprint import MAX_TRANSFERS
from finback.stage.pipeline.interface import PipelineStage
from finback.stage.pipeline.lane_queue import LaneQueue
from finback.stage.pipeline.latch import MAX_BYTES, Latch


@dataclass(frozen=True)
class Handoff:
    """What a lane makes of a step: hidden states, or after the head the outcomes."""

    product: Future[Transfer | None] = field(default_factory=Future)
    # Done once this process has no more to do for it. A worker's product comes later.
    launched: Future[None] | None = None

    def settle(self, transfer: Transfer | None) -> None:
        with suppress(InvalidStateError):  # a latch's watchdog has failed it
            self.product.set_result(transfer)

    def fail(self, error: BaseException) -> None:
        with suppress(InvalidStateError):
            self.product.set_exception(error)


@dataclass
class InFlight:
    """What the lanes' threads leave for whoever reads a step."""

    results: Callable[[], list[SpanResult]] = list  # waits for the latest stage
    done: Callable[[], bool] = lambda: True
    saves: list[PendingSaves] = field(default_factory=list)
    latched: list[Future[None]] = field(default_factory=list)  # if one fails, it has run on zeros


@dataclass(frozen=True)
class Shapes:
    """The shape that a latch must know before the outcomes come from another node."""

    outcomes: tuple[int, int]


class LaneStages:
    """The consecutive stages of one lane, and the thread that launches them.

    `shapes` are given where inputs may come from another process.
    """

    def __init__(self, stages: Sequence[PipelineStage], shapes: Shapes | None) -> None:
        self.lane = stages[0].lane
        self.has_head = stages[-1].has_head
        self.inbound: Boundary | None = None
        self.outbound: Boundary | None = None
        self.returning: Boundary | None = None  # brings the outcomes, through host memory
        self.shares_outcomes = False  # whether it has the head, and another lane needs them
        self._stages = stages
        self._shapes = shapes
        self._latch = Latch.for_lane(self.lane) if shapes else None
        self._queue = LaneQueue(self.lane)
        self._prompts: deque[Future[None]] = deque(maxlen=MAX_TRANSFERS)

    @property
    def room(self) -> Future[None] | None:
        """What another prompt's transfer to this lane must wait for, if anything."""
        return self._prompts[0] if len(self._prompts) == MAX_TRANSFERS else None

    def submit(
        self,
        batch: Batch,
        step: InFlight,
        hidden: Handoff | None,
        outcomes: Handoff | None,
        room: Future[None] | None,
        *,
        background: bool,
    ) -> Handoff:
        """Queue this lane's part of a step. A background step waits for `room` for its product."""
        handoff, num_tokens = Handoff(), sum(len(span.tokens) for span in batch)
        sources = [hidden, None if self.has_head else outcomes]
        receive = partial(self._receive, step, num_tokens, sources)
        launch = partial(self._launch, batch, step, receive, handoff)
        if background:
            after: list[Future[Any]] = [hidden.product] if hidden else []
            if room:
                after.append(room)
            launched = self._queue.submit_background(launch, after)
            self._prompts.append(launched)
        else:
            launched = self._queue.submit(launch(None), num_tokens)
        return Handoff(handoff.product, launched)

    def restore(self, span: Span, *, background: bool) -> Future[None]:
        def work(_: Interleaving | None) -> Pausable[None]:
            for stage in self._stages:
                stage.restore(span, background=background).result()
            yield from ()

        if background:
            return self._queue.submit_background(work, after=())
        return self._queue.submit(work(None), num_tokens=0)

    def stop(self) -> None:
        """Cancel what is queued, and free a thread or a device that waits at a latch."""
        self._queue.stop()
        if self._latch:
            self._latch.close()

    def join(self) -> None:
        self._queue.join()
        if self._latch:
            self._latch.close()  # the last submission may have shut one

    def _launch(
        self,
        batch: Batch,
        step: InFlight,
        receive: Callable[[], tuple[HiddenStates | None, Tensor | None]],
        handoff: Handoff,
        interleaving: Interleaving | None,
    ) -> Pausable[None]:
        outcomes: Tensor | None = None
        launched: StepFuture | None = None

        def inputs() -> tuple[HiddenStates | None, Tensor | None]:
            nonlocal outcomes
            if launched:  # the lane's stages hand the hidden states over in place
                return launched.output, outcomes
            hidden, outcomes = receive()
            return hidden, outcomes

        try:
            for stage in self._stages:
                launched = yield from stage.launch(batch, inputs, interleaving)
                step.results, step.done = launched.wait, launched.done
                step.saves += launched.saves
            assert launched is not None
            self._hand_on(launched, handoff)
        except Exception as error:
            handoff.fail(error)
            raise

    def _receive(
        self, step: InFlight, num_tokens: int, sources: list[Handoff | None]
    ) -> tuple[HiddenStates | None, Tensor | None]:
        hidden_source, outcomes_source = sources
        sources.clear()  # so that the transfer is freed once it has been copied
        hidden = outcomes = None
        if hidden_source:
            token = self._stages[0].input_shape if self._shapes else None
            shape = (num_tokens, *token) if token else None
            values = self._take(step, hidden_source, self.inbound, shape, torch.float32)
            hidden = None if values is None else HiddenStates(values)
        if outcomes_source:
            table = self._shapes.outcomes if self._shapes else None
            outcomes = self._take(step, outcomes_source, self.returning, table, torch.int32)
        return hidden, outcomes

    def _take(
        self,
        step: InFlight,
        source: Handoff,
        boundary: Boundary | None,
        shape: tuple[int, ...] | None,
        dtype: torch.dtype,
    ) -> Tensor | None:
        """Queue a product's copy to this lane. Only a latch can do that before it exists."""
        if source.launched:
            source.launched.result()
        small = shape is not None and torch.Size(shape).numel() * dtype.itemsize <= MAX_BYTES
        if self._latch and shape and small and not source.product.done():
            values, delivered = self._latch.receive(source.product, shape, dtype)
            step.latched.append(delivered)
            return values
        transfer = source.product.result()
        if transfer is None:
            return None
        return boundary.receive(transfer) if boundary else transfer.values

    def _hand_on(self, launched: StepFuture, handoff: Handoff) -> None:
        if launched.arriving:
            launched.arriving.add_done_callback(partial(_pass_arrival, handoff))
        elif launched.output:
            values = launched.output.values
            handoff.settle(self.outbound.send(values) if self.outbound else Transfer(values, None))
        elif launched.outcomes is not None and self.shares_outcomes:
            copy = launched.outcomes.to("cpu", non_blocking=True, copy=True)
            handoff.settle(Transfer(copy, self.lane.mark()))
        else:
            handoff.settle(None)


def _pass_arrival(handoff: Handoff, arriving: Future[Tensor | None]) -> None:
    if error := arriving.exception():
        handoff.fail(error)
    else:
        values = arriving.result()
        handoff.settle(None if values is None else Transfer(values, None))
