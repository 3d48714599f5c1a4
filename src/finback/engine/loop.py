"""The step loop, which is the engine's thread, and its overlap scheduling.

Overlap scheduling: the loop plans and launches the next step before it reads the last one's
result, so the host's work is hidden behind the devices'. It keeps a step on each device, launches
one more, and then reads the oldest. It does so for decode steps and for prompt steps separately,
and waits for a prompt step only when there is no decode to launch or to read.

A prompt's saves reach the host some milliseconds after its first token. While there is nothing to
do but decode, their commit to the prefix cache is therefore *deferred* for a few steps.

Only this thread touches the scheduler and the stage. Other threads reach it through a queue, which
is safe even from a finaliser.

When a worker is lost, so is the KV cache of its layers for every sequence. The loop waits for
another and then resumes each sequence from the prefix cache, as it does after a preemption. A
`Replannable` stage may change its placement during that wait. The loop looks after such a stage
even while it has no request, so that the server heals, and takes workers back, by itself.
"""

import logging
import threading
import time
from collections import deque
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from queue import Empty, SimpleQueue

from finback.core.batch import Span, SpanResult
from finback.core.errors import EngineError, WorkerLostError
from finback.engine.generation import FinishReason, Generation
from finback.engine.request import Request, deliver, report_reuse
from finback.engine.scheduler import Scheduler, StepPlan
from finback.engine.sequence import Sequence
from finback.stage.interface import Outage, Recoverable, Replannable, Stage, StepFuture

log = logging.getLogger(__name__)

# A request that loses workers without a token in between may be what kills them. After a few losses
# it runs alone, so that others do not share its blame, and after more it fails.
SUSPICIOUS_LOSSES = 2
MAX_LOSSES = 5
OUTAGE_POLL_SECONDS = 0.05
IDLE_POLL_SECONDS = 0.25
DEFERRED_STEPS = 16  # decode steps, by the end of which a prompt's saves have usually arrived


@dataclass(frozen=True)
class _Cancel:
    """A message that ends a request, if it is still open."""

    generation: Generation


class _Wake:
    """A message that something the scheduler was waiting for has happened."""


class Inbox(SimpleQueue[Request | _Cancel | _Wake | None]):
    """The queue by which other threads reach the step loop. None stops the loop."""

    def wake(self) -> None:
        """Make an idle loop call the scheduler again."""
        self.put(_Wake())


@dataclass
class _Step:
    """A step that has been launched, and whose result has not been read."""

    spans: StepPlan
    future: StepFuture
    launch_seconds: float
    background: bool
    beside_prompt: bool  # a prompt step was in flight, so its time is no decode's cost
    delivered: bool = False  # its tokens have been handed out, though its saves may yet be lost
    # Once it is delivered: how many of each sequence's tokens are those that steps computed on.
    accepted: dict[Sequence, int] = field(default_factory=dict)

    @property
    def saves(self) -> bool:
        return any(span.saves for span in self.spans.values())


class StepLoop:
    """The thread that launches the scheduler's steps and hands their results to the requests.

    It runs until it is stopped or a step fails. Then it ends all requests and closes the stage.
    """

    def __init__(
        self, stage: Stage, scheduler: Scheduler, inbox: Inbox, *, blocking: bool = False
    ) -> None:
        self.failure: str | None = None  # why no more requests are taken
        self.fatal = False  # whether that is because a step or the stage failed
        self.prefilled_tokens = self.sampled_tokens = 0
        self.drafted_tokens = self.accepted_tokens = self.proposals = 0
        self.decode_steps = self.steps_ahead = self.steps_beside_prompts = 0
        self._stage = stage
        self._cluster = stage if isinstance(stage, Recoverable) else None
        self._replanner = stage if isinstance(stage, Replannable) else None
        self._scheduler = scheduler
        self._blocking = blocking
        self._active_at = time.perf_counter()  # when it last had a request
        self._decodes: deque[_Step] = deque()  # in flight, oldest first
        self._prompts: deque[_Step] = deque()
        self._deferred: _Step | None = None  # a prompt step that is delivered and not committed
        self._deferred_for = 0  # decode steps that have been read since
        self._inbox = inbox
        self._cache = scheduler.cache
        # This lock keeps a request from entering the inbox after `failure` is set.
        self._submit_lock = threading.Lock()
        self._open: dict[Sequence, Request] = {}
        self._sequences: dict[Generation, Sequence] = {}
        # A daemon, since Python joins other threads before it runs the exit hook that stops us.
        self._thread = threading.Thread(target=self._run, name="finback-engine", daemon=True)
        self._thread.start()

    @property
    def outage(self) -> Outage | None:
        return self._cluster.outage() if self._cluster else None

    @property
    def _max_ahead(self) -> int:
        return 0 if self._blocking else self._scheduler.devices

    def submit(self, request: Request) -> None:
        with self._submit_lock:
            if self.failure is not None:
                raise EngineError(self.failure)
            self._inbox.put(request)

    def cancel(self, generation: Generation) -> None:
        self._inbox.put(_Cancel(generation))

    def stop(self) -> None:
        self._inbox.put(None)
        if self._cluster:  # the loop may be waiting for a stalled worker
            self._cluster.disconnect()
        # A finaliser may run on any thread, even on one that the engine's will wait for.
        if not threading.current_thread().name.startswith("finback-"):
            self._thread.join()

    def _run(self) -> None:
        failure = "The model has been closed."
        try:
            self._serve()
            if broken := self._stage.failure:  # it broke while idle, and closing may hide that
                failure, self.fatal = broken, True
        except Exception as error:
            failure = f"The engine stopped after a failed step: {type(error).__name__}: {error}"
            self.fatal = True
            log.exception("A step failed")
        finally:
            with self._submit_lock:
                self.failure = failure
            self._shut_down(failure)

    def _shut_down(self, failure: str) -> None:
        """End every request with `failure`, and close the prefix cache and the stage.

        The scheduler itself may be what failed, so each part runs even if those before it raise.
        """
        with closing(self._stage), closing(self._cache):
            for step in self._decodes:
                _abandon(step.spans)
            while not self._inbox.empty():
                with suppress(Exception):
                    self._read_inbox(wait=False)
            for sequence in list(self._open):
                with suppress(Exception):
                    self._end(sequence, EngineError(failure))

    def _serve(self) -> None:
        busy = False
        while self._read_inbox(wait=not busy):
            lost = False
            try:
                busy = self._advance()
            except WorkerLostError as error:
                self._requeue(self._drain(), error)
                busy = lost = True
            # The wait is outside the handler, since the error keeps the lost steps' tensors alive.
            if lost and not self._outlast_outage():
                return
            if busy or self._open:
                self._active_at = time.perf_counter()
            elif self._replanner and (self.outage or self._replan_due()):
                self._scheduler.start_over(())
                if not self._outlast_outage():
                    return
        self._drain()  # the devices must be done before their memory is freed

    def _advance(self) -> bool:
        """Launch a step of each kind and read those that are due. Returns False if idle."""
        scheduler, decodes, prompts = self._scheduler, self._decodes, self._prompts
        if self._deferred and (self._deferred_for >= DEFERRED_STEPS or not scheduler.only_decodes):
            self._commit_deferred()
        scheduler.update()
        new_decode = self._launch(background=False)
        max_prompts = min(self._max_ahead + 1, scheduler.max_prompt_steps)
        new_prompt = len(prompts) < max_prompts and self._launch(background=True)
        decoding = new_decode or bool(decodes)
        busy = decoding or new_prompt or bool(prompts)
        # With nothing to launch, only a result can let the scheduler go on.
        if len(decodes) > (self._max_ahead if new_decode else 0):
            self._read_oldest(decodes)
        if prompts:
            more_to_launch = decoding or (new_prompt and len(prompts) < max_prompts)
            if not more_to_launch or prompts[0].future.done():
                self._read_oldest(prompts)
        return busy

    def _launch(self, *, background: bool) -> bool:
        """Launch a prompt step if `background`, or else a decode step. Returns whether it did."""
        began = time.perf_counter()
        spans = self._scheduler.plan_prompts() if background else self._scheduler.plan_decodes()
        if not spans:
            return False
        try:
            future = self._stage.step(list(spans.values()), background=background)
        except BaseException:
            _abandon(spans)
            raise
        in_flight = self._prompts if background else self._decodes
        seconds = time.perf_counter() - began
        beside_prompt = background or bool(self._prompts)
        in_flight.append(_Step(spans, future, seconds, background, beside_prompt))
        if background:
            for step in self._decodes:
                step.beside_prompt = True
            return True
        self.decode_steps += 1
        self.steps_ahead += any(span.runs_ahead for span in spans.values())
        self.steps_beside_prompts += beside_prompt
        if not self._max_ahead:  # its tokens must not wait for a prompt step's call
            self._read_oldest(in_flight)
        return True

    def _read_oldest(self, in_flight: deque[_Step]) -> None:
        """Collect the oldest step. One that fails stays in flight, for `_drain` to find."""
        self._collect(in_flight[0])
        in_flight.popleft()

    def _drain(self) -> set[Sequence]:
        """Wait for every step. Returns the sequences in those that were lost."""
        lost: set[Sequence] = set()
        for in_flight in (self._decodes, self._prompts):
            with suppress(WorkerLostError):
                while in_flight and not in_flight[0].delivered:
                    self._read_oldest(in_flight)
            # A sequence's results count only in order, so those behind a lost step are dropped.
            for step in in_flight:
                _abandon(step.spans)
            while in_flight:
                step = in_flight.popleft()
                try:
                    step.future.result()
                except WorkerLostError:
                    lost.update(step.spans)
        if deferred := self._deferred:
            self._deferred = None
            try:
                self._commit(deferred, deferred.future.result())
            except WorkerLostError:
                lost.update(deferred.spans)
        return lost

    def _requeue(self, lost: set[Sequence], error: WorkerLostError) -> None:
        """Queue the open requests again after a lost worker, or end those that lose too many."""
        self._scheduler.start_over(self._open)
        for sequence in lost & self._open.keys():
            self._open[sequence].losses += 1
            sequence.solitary = self._open[sequence].losses >= SUSPICIOUS_LOSSES
            if self._open[sequence].losses == MAX_LOSSES:
                often = f"That has happened {MAX_LOSSES} times in a row during this request."
                self._end(sequence, WorkerLostError(f"{error} {often}"))

    def _outlast_outage(self) -> bool:
        """Wait, with every sequence queued, until steps can run. Returns False if told to stop.

        Unless the stage can re-plan, the wait also ends when no request is left.
        """
        assert self._cluster is not None
        replanner = self._replanner
        while self._read_inbox(wait=False):
            if replanner and self._replan_due() and (planned := replanner.replan()):
                self._scheduler.refit(planned)  # the load may need memory that the cache holds
            outage = self.outage if self._open or replanner else None
            if not outage:
                self._cluster.resume()
                if replanner:
                    self._scheduler.refit(replanner.placement)
                return True
            if time.monotonic() >= outage.deadline:
                late = f"{outage.reason} No replacement was ready within --worker-grace."
                for sequence in list(self._open):
                    self._end(sequence, WorkerLostError(late))
            time.sleep(OUTAGE_POLL_SECONDS)
        return False

    def _replan_due(self) -> bool:
        idle_seconds = 0.0 if self._open else time.perf_counter() - self._active_at
        return self._replanner is not None and self._replanner.replan_due(idle_seconds)

    def _read_inbox(self, *, wait: bool) -> bool:
        """Handle the queued messages, after waiting for one if `wait`. Returns False to stop."""
        while wait or not self._inbox.empty():
            wait = False
            try:
                message = self._inbox.get(timeout=IDLE_POLL_SECONDS if self._replanner else None)
            except Empty:
                break
            match message:
                case Request(sequence=sequence, generation=generation) as request:
                    self._open[sequence] = request
                    self._sequences[generation] = sequence
                    self._scheduler.add(sequence)
                case _Cancel(generation) if generation in self._sequences:
                    self._end(self._sequences[generation], "cancelled")
                case None:
                    return False
        return True

    def _collect(self, step: _Step) -> None:
        """Wait for a step and deliver its tokens, then commit its saves to the prefix cache.

        Requests end last, so that whoever sees an answer end finds it in the cache.
        """
        began = time.perf_counter()
        results = step.future.wait()
        now = time.perf_counter()
        step.delivered = True
        endings: dict[Sequence, FinishReason | EngineError] = {}
        try:
            for (sequence, span), result in zip(step.spans.items(), results, strict=True):
                known = len(sequence.tokens)
                # A sequence that has ended may have had more steps under way. Only saves count.
                if request := self._open.get(sequence):
                    if step.background:
                        prompt_end = min(span.end, request.generation.prompt_tokens)
                        self.prefilled_tokens += max(prompt_end - span.start, 0)
                    if ending := self._deliver(request, span, result, now):
                        endings[sequence] = ending
                # The newest token of a step was sampled by it, so it has no KV entries yet.
                step.accepted[sequence] = max(known, len(sequence.tokens) - 1)
                self._scheduler.read(sequence)
            self._deferred_for += 1
            if step.saves or endings:  # saves enter the cache in the order of their steps
                self._commit_deferred()
            may_defer = step.background and self._max_ahead and self._scheduler.only_decodes
            if step.saves and may_defer and not endings:
                self._deferred, self._deferred_for = step, 0
            else:
                self._commit(step, step.future.result() if step.saves else results)
        finally:
            for sequence, ending in endings.items():
                self._end(sequence, ending)
        if not step.beside_prompt:
            seconds = step.launch_seconds + time.perf_counter() - began
            self._scheduler.controller.record(list(step.spans.values()), seconds)

    def _commit(self, step: _Step, results: list[SpanResult]) -> None:
        for (sequence, span), result in zip(step.spans.items(), results, strict=True):
            if sequence.cache_handle:
                self._cache.commit(sequence.cache_handle, span, result, step.accepted[sequence])

    def _commit_deferred(self) -> None:
        """Wait for the deferred saves. If they are lost, they stay for `_drain` to find."""
        if step := self._deferred:
            results = step.future.result()
            self._deferred = None
            self._commit(step, results)

    def _deliver(
        self, request: Request, span: Span, result: SpanResult, now: float
    ) -> FinishReason | EngineError | None:
        """Hand a result to its request, and count its tokens. Returns how the request ends."""
        tokens = request.sequence.tokens
        known = len(tokens)
        if span.rewinds:  # the stage has moved it here
            span = replace(span, start=known - 1)
        self.sampled_tokens += len(result.tokens)
        self.drafted_tokens += span.drafts
        self.accepted_tokens += len(result.tokens[1:])
        self.proposals += span.propose
        report_reuse(request)
        ending = deliver(request, span, result, now)
        # Accepted drafts go unused after the answer's end or a change of the logits edit.
        unused = known + len(result.tokens) - len(tokens)
        self.sampled_tokens -= unused
        self.accepted_tokens -= unused
        return ending

    def _end(self, sequence: Sequence, ending: FinishReason | EngineError) -> None:
        request = self._open.pop(sequence)
        del self._sequences[request.generation]
        try:
            self._scheduler.remove(sequence)
        finally:
            report_reuse(request)
            request.generation.put(ending)


def _abandon(spans: StepPlan) -> None:
    """Settle the late edits of a step whose tokens nobody will read, so that no lane waits."""
    for span in spans.values():
        if span.late_edit and not span.late_edit.done():
            span.late_edit.set_result(None)
