"""The coordinator's end of one link: what that worker has said, and the steps that it owes."""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field

from finback.core.batch import Batch, SpanResult, without_restores
from finback.core.config import Config
from finback.core.errors import LinkError, WorkerLostError
from finback.core.placement import LayerRange, Placement
from finback.model.forward import HiddenStates
from finback.remote.kv_transfer import SaveReceiver
from finback.remote.link import Link, Payload
from finback.remote.messages import (
    Assignment,
    Failed,
    Hello,
    Loading,
    Message,
    Ready,
    SavedPiece,
    StepReply,
    Usage,
)
from finback.remote.steps import StepCodec
from finback.stage.interface import StepFuture

STEP_SECONDS = 900.0  # heartbeats show that a process lives, but not that its GPU does
PIECES_IN_FLIGHT = 4  # of a restore; bounds the memory that it takes on a busy worker


@dataclass(frozen=True)
class RemoteStep:
    """A step that has been sent, and that the worker's reply completes."""

    batch: Batch
    outcome: Future[tuple[list[SpanResult], HiddenStates | None]] = field(default_factory=Future)

    def hidden(self) -> HiddenStates | None:
        return self.outcome.result()[1]

    def result(self) -> list[SpanResult]:
        return self.outcome.result()[0]


class Peer:
    """One connected worker, as the coordinator sees it. Its replies come in the steps' order."""

    def __init__(self, name: str, hello: Hello, layer_range: LayerRange | None, link: Link) -> None:
        self.name = name
        self.hello = hello
        self.layer_range = layer_range  # None until the planner has chosen
        self.link = link
        self.loading: Loading | None = None
        self.placement: Placement | None = None  # once it is ready
        self.failure: str | None = None  # in its own words
        self.usage = Usage()
        self.missed = False  # whether its loss has been logged
        self._assigned: tuple[Assignment, StepCodec] | None = None
        self._owed: deque[tuple[RemoteStep, SaveReceiver]] = deque()
        self._owing = threading.Lock()  # no step is added once the owed ones have been failed
        self._waiting_since = 0.0

    @property
    def ready(self) -> bool:
        return self.placement is not None and not self.link.lost

    @property
    def loss(self) -> str:
        layers = f" with layers {self.layer_range}" if self.layer_range else ""
        return f"Worker {self.name}{layers} was lost: {str(self.link.lost).rstrip('.')}."

    def listen(self, on_news: Callable[["Peer"], None]) -> None:
        """Start to receive. `on_news` is told when the worker loads more, is ready or is lost."""

        def on_frame(message: Message, payload: Payload) -> None:
            self._take(message, payload)
            if isinstance(message, Loading | Ready):
                on_news(self)

        def on_lost() -> None:
            on_news(self)  # first, so that whoever sees a step fail also sees the outage
            with self._owing:
                while self._owed:
                    self._owed.popleft()[0].outcome.set_exception(WorkerLostError(self.loss))

        self.link.listen(on_frame, on_lost)

    def assign(self, config: Config, assignment: Assignment) -> None:
        codec = StepCodec(config, assignment)
        self._waiting_since = time.monotonic()
        self.layer_range, self._assigned = assignment.layer_range, (assignment, codec)
        self.link.max_payload_bytes = codec.max_payload_bytes
        with suppress(LinkError):  # the link's thread reports it
            self.link.send(assignment)

    def step(self, batch: Batch, hidden: HiddenStates) -> StepFuture:
        assert self._assigned is not None
        codec = self._assigned[1]
        self.restore(batch)
        receiver = SaveReceiver(codec.kv, batch)
        step = self._send(codec.pack_step(batch, hidden), without_restores(batch), receiver)
        saves = [receiver.saved] if any(span.saves for span in batch) else []
        return StepFuture(step.result, fetch_output=step.hidden, saves=saves)

    def restore(self, batch: Batch) -> None:
        """Send a batch's restores, in pieces, of which only a few are unanswered at a time."""
        assert self._assigned is not None
        codec = self._assigned[1].kv
        pieces: deque[RemoteStep] = deque()
        for frame in codec.pack_restores(batch):
            if len(pieces) == PIECES_IN_FLIGHT:
                pieces.popleft().result()
            pieces.append(self._send(frame, [], SaveReceiver(codec, [])))

    def _send(
        self, frame: tuple[Message, Payload], batch: Batch, receiver: SaveReceiver
    ) -> RemoteStep:
        step = RemoteStep(batch)
        with self._owing:
            if self.link.lost:
                raise WorkerLostError(self.loss)
            if not self._owed:
                self._waiting_since = time.monotonic()
            self._owed.append((step, receiver))
        with suppress(LinkError):  # the link's thread fails the step
            self.link.send(*frame)
        return step

    def drop_if_stuck(self) -> None:
        """Drop the link to a worker that lives but has long made no progress."""
        loading = self._assigned is not None and self.placement is None
        if (loading or self._owed) and time.monotonic() - self._waiting_since > STEP_SECONDS:
            awaited = "advanced in loading" if loading else "finished a step"
            self.link.drop(f"it has not {awaited} in {STEP_SECONDS:g} seconds")

    def _take(self, message: Message, payload: Payload) -> None:
        match message, self._assigned:
            case StepReply() as reply, (_, codec) if self._owed:
                step, receiver = self._owed[0]
                outcome = codec.unpack_reply(step.batch, reply, payload)
                receiver.finish()
                self._waiting_since = time.monotonic()
                self._owed.popleft()
                step.outcome.set_result(outcome)
            case SavedPiece(), _ if self._owed:
                self._owed[0][1].take(payload)
            case Usage() as usage, _:
                self.usage = usage
            case Loading() as loading, _:
                self.loading, self._waiting_since = loading, time.monotonic()
            case Ready() as ready, (assignment, _):
                self.placement = ready.placement(assignment.capacity)
            case Failed(reason=reason), _:
                self.failure = reason
                raise LinkError(reason)
            case _:
                raise LinkError(f"it sent {message.kind!r} out of turn")
