"""A worker's time with one coordinator: steps come in, and their results go out.

The link's thread queues each step. The caller's thread answers the foreground steps, so Ctrl-C
finds it waiting, and a second thread answers the background steps, which those overtake.
"""

import logging
import math
import os
import threading
import time
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import NoReturn

from finback.core.batch import Batch
from finback.core.errors import LinkError
from finback.core.placement import Placement
from finback.remote.link import Link, Payload
from finback.remote.messages import (
    Assignment,
    Message,
    Ready,
    RestorePiece,
    StepInput,
    StepRequest,
    Usage,
)
from finback.remote.steps import StepCodec
from finback.stage.interface import StepFuture
from finback.stage.pipeline.boundary import Transfer
from finback.stage.pipeline.footprint import MAX_TRANSFERS
from finback.stage.pipeline.lane_stages import Handoff
from finback.stage.pipeline.pipeline import Pipeline
from finback.weights.watch import FileWatch

USAGE_SECONDS = 2.0
ABANDONED_SECONDS = 300.0  # for a step to end once its link is lost

_log = logging.getLogger(__name__)


@dataclass
class _Announced:
    """A step whose spans have come, and whose input has not."""

    batch: Batch
    background: bool
    hidden: Handoff = field(default_factory=Handoff)
    outcomes: Handoff = field(default_factory=Handoff)
    queued: bool = False

    def fail(self, error: Exception) -> None:
        self.hidden.fail(error)
        self.outcomes.fail(error)
        for span in self.batch:
            if span.late_edit:
                span.late_edit.set_exception(error)


class Session:
    """Serves one link. Its methods raise `LinkError` once that is lost."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._inbox: SimpleQueue[Assignment | StepFuture | Exception] = SimpleQueue()
        self._background: SimpleQueue[tuple[StepFuture, Future[None]] | None] = SimpleQueue()
        self._running: tuple[Pipeline, StepCodec] | None = None
        self._watch: FileWatch | None = None
        self._assigned = False
        self._queueing = threading.Lock()  # guards the next three, and the pipeline's order
        self._announced: _Announced | None = None
        self._unanswered = 0  # foreground steps that have been queued
        self._answered: deque[Future[None]] = deque(maxlen=MAX_TRANSFERS)  # the last in background
        self._answerer: threading.Thread | None = None
        self._over = threading.Event()  # set once no thread waits for a step
        link.listen(self._take, self._on_lost)

    def assignment(self) -> Assignment:
        """Wait for the coordinator to assign this worker its layers."""
        first = self._inbox.get()
        if not isinstance(first, Assignment):
            raise LinkError(self._link.lost)
        return first

    def run(
        self, pipeline: Pipeline, placement: Placement, codec: StepCodec, watch: FileWatch | None
    ) -> NoReturn:
        """Answer steps. Nothing is sent that may come from a file that `watch` sees changed."""
        link, self._watch = self._link, watch
        link.max_payload_bytes = codec.max_payload_bytes
        self._running = (pipeline, codec)
        self._answerer = threading.Thread(
            target=self._answer_background, args=(codec,), name="finback-answer", daemon=True
        )
        self._answerer.start()
        link.send(Ready.of(placement))
        reported = -math.inf
        while True:
            if time.monotonic() - reported >= USAGE_SECONDS:
                link.send(_usage_of(pipeline))
                reported = time.monotonic()
            with suppress(Empty):
                self._answer_foreground(self._inbox.get(timeout=USAGE_SECONDS), codec)

    def close(self) -> None:
        """End the link, and wait until no thread uses it."""
        self._link.drop("the link was closed")
        self._background.put(None)
        if self._answerer:
            self._answerer.join()
        self._over.set()

    def _answer_foreground(
        self, step: Assignment | StepFuture | Exception, codec: StepCodec
    ) -> None:
        if not isinstance(step, StepFuture):
            raise step if isinstance(step, Exception) else LinkError("it assigned layers twice")
        self._answer(step, codec, background=False)
        with self._queueing:
            self._unanswered -= 1
            self._queue_ahead()

    def _answer_background(self, codec: StepCodec) -> None:
        """Wait for every step, even on a lost link, so that none is left for the next session."""
        while queued := self._background.get():
            step, answered = queued
            try:
                with suppress(LinkError):  # the link's thread reports it
                    self._answer(step, codec, background=True)
            except Exception as error:
                self._inbox.put(error)
            del step, queued  # this frees its hidden states and the KV cache that it saved
            answered.set_result(None)

    def _answer(self, step: StepFuture, codec: StepCodec, *, background: bool) -> None:
        try:
            results, hidden = step.result(), step.hidden
        finally:  # if the step failed, a changed file is the cause to report
            if self._watch:
                self._watch.check()
        saved = (result.saved for result in results)
        for frame in codec.kv.pack_saved(saved, background=background):
            self._link.send(*frame)
        self._link.send(*codec.pack_reply(results, hidden, background=background))

    def _take(self, message: Message, payload: Payload) -> None:
        with self._queueing:
            match message, self._running, self._announced:
                case StepRequest(background=background), (_, codec), None:
                    self._announced = _Announced(codec.unpack_step(payload), background)
                    self._queue_ahead()
                case StepInput() as step_input, (_, codec), _Announced() as step:
                    self._feed(step, step_input, payload, codec)
                case RestorePiece(background=background) as piece, (pipeline, codec), None:
                    span = codec.kv.unpack_restore(piece, payload)
                    self._await_answer(pipeline.restore(span, background=background), background)
                case Assignment() as assignment, _, _ if not self._assigned:
                    self._assigned = True
                    self._inbox.put(assignment)
                case _:
                    raise LinkError(f"it sent {message.kind!r} out of turn")

    def _feed(
        self, step: _Announced, message: StepInput, payload: Payload, codec: StepCodec
    ) -> None:
        hidden, outcomes = codec.unpack_input(step.batch, message, payload)
        self._announced = None
        step.hidden.settle(Transfer(hidden.values, None))
        step.outcomes.settle(None if outcomes is None else Transfer(outcomes, None))
        for span in step.batch:
            if span.late_edit:
                span.late_edit.set_result(message.edits.get(span.slot))
        if not step.queued:
            self._queue(step)

    def _queue_ahead(self) -> None:
        """Queue a foreground step before its input, once that needs nothing more from here.

        Its GPU will wait at a latch, which is safe only after the earlier steps' replies have left.
        """
        step = self._announced
        if step and not (step.queued or step.background or self._unanswered):
            self._queue(step)

    def _queue(self, step: _Announced) -> None:
        assert self._running is not None
        step.queued, background = True, step.background
        outcomes = step.outcomes if any(span.runs_ahead for span in step.batch) else None
        # On a slow link the outputs would otherwise gather, and from a GPU they are pinned.
        room = self._answered[0] if len(self._answered) == MAX_TRANSFERS else None
        future = self._running[0].step_ahead(
            step.batch, step.hidden, outcomes, background=background, room=room
        )
        self._await_answer(future, background)

    def _await_answer(self, step: StepFuture, background: bool) -> None:
        if background:
            self._answered.append(Future())
            self._background.put((step, self._answered[-1]))
        else:
            self._unanswered += 1
            self._inbox.put(step)

    def _on_lost(self) -> None:
        error = LinkError(self._link.lost)
        with self._queueing:
            step, self._announced = self._announced, None
        if step:
            step.fail(error)
        self._inbox.put(error)
        if self._running and not self._over.wait(ABANDONED_SECONDS):
            _log.error("A step is stuck, long after the coordinator was lost. Exiting.")
            os._exit(1)  # unwinding would wait for the step, and only an exit frees its GPU


def _usage_of(pipeline: Pipeline) -> Usage:
    pipeline.check()  # an idle worker that has lost a rank is then replaced before it is needed
    peaks = tuple(stage.peak_bytes() for stage in pipeline.stages)
    return Usage(peak_bytes=max(peaks), stage_peaks=peaks, experts=pipeline.expert_report())
