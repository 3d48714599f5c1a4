"""The coordinator's end of one link: what that worker has said, and the steps that it owes."""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field

from torch import Tensor

from finback.core.batch import Batch, SpanResult, without_restores
from finback.core.config import Config
from finback.core.errors import LinkError, WorkerLostError
from finback.core.pausable import Pausable
from finback.core.placement import LayerRange, Placement
from finback.planner.cluster import Node
from finback.remote.kv_transfer import SaveReceiver
from finback.remote.link import Link, Payload
from finback.remote.messages import (
    Assignment,
    Failed,
    Hello,
    Loading,
    Message,
    Ready,
    RestorePiece,
    SavedPiece,
    StepReply,
    StepRequest,
    Usage,
)
from finback.remote.steps import StepCodec
from finback.stage.interface import StepFuture
from finback.stage.pipeline.interface import StepInputs
from finback.weights.direct import SLOWEST_DISK
from finback.weights.formats import FP8_ROW
from finback.weights.schema import engram_tables

STEP_SECONDS = 900.0  # heartbeats show that a process lives, but not that its GPU does
PAUSE_SECONDS = 0.005
PIECES_IN_FLIGHT = 4  # of a restore; bounds the memory that it takes on a busy worker


@dataclass(frozen=True)
class RemoteStep:
    """A step that has been sent, and that the worker's reply completes."""

    batch: Batch
    saves: SaveReceiver
    results: Future[list[SpanResult]] = field(default_factory=Future)
    product: Future[Tensor | None] = field(default_factory=Future)  # hidden states or outcomes


class Peer:
    """One connected worker, as the coordinator sees it. It answers each kind of step in order."""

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
        # The steps that it has yet to answer, by whether they are in the background.
        self._owed: dict[bool, deque[RemoteStep]] = {False: deque(), True: deque()}
        self._owing = threading.Lock()  # no step is added once the owed ones have been failed
        self._waiting_since = 0.0
        self._reading_seconds = 0.0

    @property
    def ready(self) -> bool:
        return self.placement is not None and not self.link.lost

    @property
    def standing_by(self) -> bool:
        """Whether the worker has joined, and waits to be assigned layers."""
        return self.layer_range is None and not self.link.lost

    @property
    def loss(self) -> str:
        layers = f" with layers {self.layer_range}" if self.layer_range else ""
        return f"Worker {self.name}{layers} was lost: {str(self.link.lost).rstrip('.')}."

    def as_node(self) -> Node:
        """Describe the worker to the planner."""
        hello, held = self.hello, self.hello.loaded
        return Node(
            name=self.name,
            hardware=hello.hardware,
            options=hello.options,
            layer_range=self.layer_range,
            loaded=(held.layer_range, held.capacity) if held else None,
        )

    def listen(self, on_news: Callable[["Peer"], None]) -> None:
        """Start to receive. `on_news` is told when the worker loads more, is ready or is lost."""

        def on_frame(message: Message, payload: Payload) -> None:
            self._take(message, payload)
            if isinstance(message, Loading | Ready):
                on_news(self)

        def on_lost() -> None:
            on_news(self)  # first, so that whoever sees a step fail also sees the outage
            with self._owing:
                for owed in self._owed.values():
                    while owed:
                        step, error = owed.popleft(), WorkerLostError(self.loss)
                        step.product.set_exception(error)
                        step.results.set_exception(error)

        self.link.listen(on_frame, on_lost)

    def assign(self, config: Config, assignment: Assignment) -> None:
        codec = StepCodec(config, assignment)
        # The driver pins an Engram table, and so reads it, in one call that reports no progress.
        tables = engram_tables(config, assignment.layer_range.layers)
        self._reading_seconds = sum(FP8_ROW.nbytes(each.shape) for each in tables) / SLOWEST_DISK
        self._waiting_since = time.monotonic()
        self.layer_range, self._assigned = assignment.layer_range, (assignment, codec)
        self.link.max_payload_bytes = codec.max_payload_bytes
        with suppress(LinkError):  # the link's thread reports it
            self.link.send(assignment)

    def launch(
        self, batch: Batch, receive: StepInputs, *, background: bool
    ) -> Pausable[StepFuture]:
        """Send a step's spans at once, and its input when that exists."""
        assert self._assigned is not None
        codec = self._assigned[1]
        # A background step starts only once its input exists, so it has nothing to send ahead.
        inputs = receive() if background else None
        yield from self.restore(batch, background=background)
        step = RemoteStep(without_restores(batch), SaveReceiver(codec.kv, batch))
        self._ask(step, *codec.pack_step(step.batch, background=background))
        try:
            hidden, outcomes = inputs or receive()
            assert hidden is not None
            frame = codec.pack_input(batch, hidden, outcomes)
        except BaseException:
            self._send(*codec.blank_input(batch))
            raise
        self._send(*frame)
        saves = [step.saves.saved] if any(span.saves for span in batch) else []
        results = step.results
        return StepFuture(results.result, results.done, arriving=step.product, saves=saves)

    def restore(self, batch: Batch, *, background: bool) -> Pausable[None]:
        """Send a batch's restores, in pieces, of which only a few are unanswered at a time."""
        assert self._assigned is not None
        codec = self._assigned[1].kv
        pieces: deque[Future[list[SpanResult]]] = deque()
        for message, payload in codec.pack_restores(batch, background=background):
            if len(pieces) == PIECES_IN_FLIGHT:
                # The worker may be in the middle of a prompt, and decodes must not wait for that.
                while not wait([pieces[0]], PAUSE_SECONDS).done:
                    yield
                pieces.popleft().result()
            piece = RemoteStep([], SaveReceiver(codec, []))
            self._ask(piece, message, payload)
            pieces.append(piece.results)

    def _ask(self, step: RemoteStep, message: StepRequest | RestorePiece, payload: Payload) -> None:
        with self._owing:
            if self.link.lost:
                raise WorkerLostError(self.loss)
            if not any(self._owed.values()):
                self._waiting_since = time.monotonic()
            self._owed[message.background].append(step)
        self._send(message, payload)

    def _send(self, message: Message, payload: Payload) -> None:
        with suppress(LinkError):  # the link's thread fails the steps that are owed
            self.link.send(message, payload)

    def drop_if_stuck(self) -> None:
        """Drop the link to a worker that lives but has long made no progress."""
        loading = self._assigned is not None and self.placement is None
        owes = loading or any(self._owed.values())
        allowed = STEP_SECONDS + (self._reading_seconds if loading else 0)
        if owes and time.monotonic() - self._waiting_since > allowed:
            awaited = "advanced in loading" if loading else "finished a step"
            self.link.drop(f"it has not {awaited} in {allowed:,.0f} seconds")

    def _take(self, message: Message, payload: Payload) -> None:
        match message, self._assigned:
            case StepReply(background=background) as reply, (_, codec) if self._owed[background]:
                step = self._owed[background][0]
                results, product = codec.unpack_reply(step.batch, reply, payload)
                step.saves.finish()
                self._waiting_since = time.monotonic()
                self._owed[background].popleft()
                step.product.set_result(product)  # first, since a GPU may be waiting for it
                step.results.set_result(results)
            case SavedPiece(background=background), _ if self._owed[background]:
                self._owed[background][0].saves.take(payload)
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
