"""A lane's thread, which runs decode steps between the layers of a prompt's step.

Smaller chunks would not keep decodes going: every chunk reads all of the experts, and in a hybrid
it brings them over the bus. So the chunk stays large, and pauses.

Submissions start in order, except that foreground ones overtake a background one that is not ready
or has paused.
"""

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import torch

from finback.core.pausable import Pausable, finish
from finback.ops.operands import Interleaving
from finback.stage.lane import Lane

# Beside a prompt, a decode step is launched at most this often. On an H200 a layer of a full chunk
# takes 17 ms and one token 5 ms, so a lone sequence decodes once a layer and takes a fifth of the
# time. The period grows with the step, so that a larger one does not crowd out the prompt.
PERIOD_SECONDS = 0.008
PERIOD_SECONDS_A_TOKEN = 0.002


@dataclass(eq=False, kw_only=True)
class _Submission:
    """A lane's part of a step or of a restore, from its submission until it is launched."""

    number: int
    work: Pausable[None]
    launched: Future[None] = field(default_factory=Future)
    num_tokens: int = 0
    after: Sequence[Future[Any]] = ()
    interleaving: Interleaving = field(default_factory=Interleaving)
    last_layer: torch.cuda.Event | None = None  # follows the work of its latest pause

    @property
    def ready(self) -> bool:
        return all(future.done() for future in self.after)


class LaneQueue:
    """Launches one lane's steps, on a thread in which the lane is current."""

    def __init__(self, lane: Lane) -> None:
        self._lane = lane
        self._numbers = itertools.count()
        self._foreground: deque[_Submission] = deque()
        self._background: deque[_Submission] = deque()
        self._changed = threading.Condition()
        self._closed = False
        self._next_foreground_at = 0.0
        self._background_is_due = False  # so that both kinds run, however slow the other is
        # A daemon, since Python joins other threads before it runs the exit hook that closes us.
        self._thread = threading.Thread(target=self._serve, name="finback-lane", daemon=True)
        self._thread.start()

    def submit(self, work: Pausable[None], num_tokens: int) -> Future[None]:
        """Queue a foreground submission. It runs without a pause, and may block for its inputs."""
        submission = _Submission(number=next(self._numbers), work=work, num_tokens=num_tokens)
        return self._add(self._foreground, submission)

    def submit_background(
        self, work: Callable[[Interleaving], Pausable[None]], after: Sequence[Future[Any]]
    ) -> Future[None]:
        """Queue background work, to start once `after` are done. It must block for nothing else.

        A foreground submission on another lane may be waiting for one that is queued behind it.
        """
        interleaving = Interleaving()
        submission = _Submission(
            number=next(self._numbers),
            work=work(interleaving),
            after=after,
            interleaving=interleaving,
        )
        for future in after:
            future.add_done_callback(self._wake)
        return self._add(self._background, submission)

    def stop(self) -> None:
        """Have the thread cancel the submissions that are left, and end."""
        self._closed = True
        self._wake()

    def join(self) -> None:
        self._thread.join()

    def _add(self, queue: deque[_Submission], submission: _Submission) -> Future[None]:
        with self._changed:
            queue.append(submission)
            self._changed.notify()
        return submission.launched

    def _wake(self, *_: object) -> None:
        with self._changed:
            self._changed.notify()

    def _serve(self) -> None:
        with self._lane.current():
            self._lane.drain()  # gives this thread its CUDA context, which a latch needs
            while queue := self._next_queue():
                self._advance(queue)
        for submission in (*self._foreground, *self._background):
            submission.launched.cancel()
        self._foreground.clear()
        self._background.clear()

    def _next_queue(self) -> deque[_Submission] | None:
        """Wait for a submission that can run. Returns the queue that it heads, or None to stop."""
        with self._changed:
            while not self._closed:
                if self._background and self._background[0].ready:
                    return self._foreground if self._foreground_goes_first() else self._background
                if self._foreground:
                    return self._foreground
                self._changed.wait()
        return None

    def _foreground_goes_first(self) -> bool:
        if not self._foreground:
            return False
        background = self._background[0]
        if self._foreground[0].number < background.number:
            return True
        if self._background_is_due or not background.interleaving.possible:
            return False
        return time.monotonic() >= self._next_foreground_at

    def _advance(self, queue: deque[_Submission]) -> None:
        submission = queue[0]
        try:
            if queue is self._foreground:
                self._run_foreground(submission)
            elif self._resume_background(submission):
                return
        except Exception as error:
            queue.popleft()
            submission.launched.set_exception(error)
        else:
            queue.popleft()
            submission.launched.set_result(None)

    def _run_foreground(self, submission: _Submission) -> None:
        finish(submission.work)
        period = PERIOD_SECONDS + PERIOD_SECONDS_A_TOKEN * submission.num_tokens
        self._next_foreground_at = time.monotonic() + period
        self._background_is_due = True

    def _resume_background(self, submission: _Submission) -> bool:
        """Run a submission to its next pause. Returns whether it has more to do."""
        # A sequence that has just decoded will be back before the layer is over.
        just_decoded = time.monotonic() < self._next_foreground_at
        submission.interleaving.wanted = bool(self._foreground) or just_decoded
        submission.interleaving.possible, self._background_is_due = True, False
        submission.after = ()  # these hold its inputs, which it frees once it has copied them
        try:
            next(submission.work)
        except StopIteration:
            return False
        # The device is kept only one layer ahead, since a decode waits for all that it has queued.
        before, submission.last_layer = submission.last_layer, self._lane.mark()
        if before is not None:
            before.synchronize()
        return True
