"""Starts a stage's followers, notices when one dies or hangs, and ends them all.

A split is never repaired: the first fault kills every follower and aborts the exchange, which frees
whatever the leader had waiting for them. Patience is counted in the supervisor's own polls, so a
machine that was suspended blames nobody when it wakes.
"""

import logging
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from finback.core.errors import DeviceError, DeviceMemoryError, EngineError, FinbackError
from finback.stage.tensor_parallel.commands import Channel, Command, Failed, Heartbeat
from finback.stage.tensor_parallel.exchange import Exchange, follower_variables
from finback.stage.tensor_parallel.watchdog import Watchdog
from finback.weights.direct import SLOWEST_DISK

POLL_SECONDS = 0.1
SILENCE_SECONDS = 8.0
LOADING_SILENCE_SECONDS = 120.0  # importing torch from a cold disk lets no other thread run
# With no progress on any rank. A coordinator waits longer for a worker, and so hears the cause.
LOADING_STALL_SECONDS = 600.0

_log = logging.getLogger(__name__)


class _Follower:
    """A follower's process, and what was last heard of it."""

    def __init__(self, devices: Sequence[str], rank: int, arguments: Sequence[str]) -> None:
        self.name = f"Rank {rank} of the tensor split, on {devices[rank]},"
        self.heartbeat = Heartbeat(state="starting")  # the latest
        self._silent = 0.0
        ours, theirs = socket.socketpair()
        with ours, theirs:
            program = [sys.executable, "-P", "-m", f"{__package__}.follower"]
            # In a session of its own, a terminal's Ctrl-C reaches only the leader.
            self.process = subprocess.Popen(
                [*program, str(theirs.fileno()), *arguments],
                stdin=subprocess.DEVNULL,
                stdout=2,
                pass_fds=[theirs.fileno()],
                env=os.environ | follower_variables(devices, rank),
                start_new_session=True,
            )
            self.channel = Channel(ours.detach())

    def fault(self) -> FinbackError | None:
        """Read what it has sent in this poll, and return the error if it is lost."""
        self._silent += POLL_SECONDS
        kind = EngineError if self.heartbeat.state == "ready" else DeviceError
        try:
            while self.channel.connection.poll():
                match self.channel.receive()[0]:
                    case Heartbeat() as heartbeat:
                        self.heartbeat, self._silent = heartbeat, 0.0
                    case Failed(reason=reason, out_of_memory=memory, trace=trace):
                        if trace:
                            _log.error("%s met an error.\n%s", self.name, trace.rstrip())
                        failure = f"{self.name} failed. {reason}"
                        return DeviceMemoryError(failure) if memory else kind(failure)
        except (EOFError, OSError):
            return kind(f"{self.name} {self._ending()}.")
        limit = SILENCE_SECONDS if self.heartbeat.state == "ready" else LOADING_SILENCE_SECONDS
        if self._silent > limit:
            return kind(f"{self.name} was silent for {limit:.0f} seconds.")
        return None

    def _ending(self) -> str:
        try:
            status = self.process.wait(1)
        except subprocess.TimeoutExpired:  # a driver can take long to let a process go
            return "ended"
        if status < 0:
            return f"ended by a signal ({signal.strsignal(-status)})"
        return f"ended with status {status}"


class Supervisor:
    """The followers of one stage. Each of them is given `arguments`.

    A rank's loading may read `unreported_bytes` between two reports of its progress.
    """

    def __init__(
        self,
        devices: Sequence[str],
        exchange: Exchange,
        arguments: Sequence[str],
        unreported_bytes: int,
    ) -> None:
        self.failure: FinbackError | None = None  # set before anything can yield a junk result
        self.watchdog = Watchdog(exchange)
        self._devices = devices
        self._exchange = exchange
        self._followers: list[_Follower] = []
        self._loading = True
        self._heartbeats: list[Heartbeat] = []  # the followers', at the last poll
        self._stalled = 0.0  # seconds since any rank's loading advanced
        self._reading_seconds = unreported_bytes / SLOWEST_DISK
        self._failed = threading.Event()
        self._failing = threading.Lock()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="finback-ranks", daemon=True)
        self._thread.start()
        try:
            for rank in range(1, len(devices)):
                self._followers.append(_Follower(devices, rank, arguments))
        except BaseException:
            self.close()
            raise

    def check(self) -> None:
        """Raise the split's failure, if it has had one."""
        if failure := self.failure:
            raise type(failure)(str(failure))  # a fresh one keeps no tensors alive by its traceback

    def send(self, command: Command, payload: bytes = b"", *, rank: int | None = None) -> None:
        """Send to one follower or to all. One that has ended is reported by `check`."""
        for follower in self._followers if rank is None else [self._followers[rank - 1]]:
            with suppress(OSError):
                follower.channel.send(command, payload)

    def wait_until_past(self, *states: str) -> None:
        """Block while any follower is in one of these states."""
        while any(follower.heartbeat.state in states for follower in self._followers):
            self._failed.wait(POLL_SECONDS)
            self.check()

    def note_progress(self) -> None:
        """Note that the leader's own loading has advanced."""
        self._stalled = 0.0

    def finish_loading(self) -> None:
        """Wait for the followers to have loaded, as the leader has."""
        self.wait_until_past("starting", "loading")
        self._loading = False
        self.check()

    @contextmanager
    def together(self) -> Iterator[None]:
        """Enclose work that the followers do too, and that so cannot be given up on one rank."""
        self.check()
        try:
            yield
        except Exception as error:
            # A follower's end shows first as a collective's error, which names nobody.
            if not isinstance(error, FinbackError):
                self._failed.wait(10 * POLL_SECONDS)
            self.check()
            self.fail(EngineError(f"Rank 0 of the tensor split failed. {error}"), logged=False)
            raise

    def fail(self, failure: FinbackError, *, logged: bool = True) -> None:
        """End the split, from any thread. The first failure is kept."""
        with self._failing:
            if self.failure:
                return
            self.failure = failure
        if logged and isinstance(failure, EngineError):  # `load` raises the others
            _log.error("%s", failure)
        self._failed.set()
        self._kill()
        self._exchange.abort()

    def close(self) -> None:
        """End the followers. The leader must have no collective left that waits for them."""
        self._stopped.set()
        self._thread.join()
        self._kill()
        for follower in self._followers:
            follower.channel.close()

    def _kill(self) -> None:
        for follower in self._followers:
            follower.process.kill()
        for follower in self._followers:
            with suppress(subprocess.TimeoutExpired):  # stuck in a driver, it cannot be hurried
                follower.process.wait(SILENCE_SECONDS)

    def _watch(self) -> None:
        while not (self._stopped.wait(POLL_SECONDS) or self.failure):
            # A follower that is killed breaks the others' collectives, and they then report that.
            killed_first = sorted(self._followers, key=lambda each: (each.process.poll() or 0) >= 0)
            faults = filter(None, map(_Follower.fault, killed_first))
            stall = self._stalled_load if self._loading else self._stalled_step
            if fault := next(faults, None) or stall():
                self.fail(fault)

    def _stalled_load(self) -> DeviceError | None:
        """A rank may wait long for another that is loading, so one that advances is enough."""
        heartbeats = [follower.heartbeat for follower in self._followers]
        self._stalled = self._stalled + POLL_SECONDS if heartbeats == self._heartbeats else 0.0
        self._heartbeats = heartbeats
        if self._stalled <= (allowed := LOADING_STALL_SECONDS + self._reading_seconds):
            return None
        return DeviceError(self._hang(f"in loading for {allowed:.0f} seconds"))

    def _stalled_step(self) -> EngineError | None:
        try:
            seconds = self.watchdog.overdue(POLL_SECONDS)
        except RuntimeError as error:
            return EngineError(f"Rank 0 of the tensor split failed. {error}")
        return None if seconds is None else EngineError(self._hang(f"in {seconds:.0f} seconds"))

    def _hang(self, when: str) -> str:
        return (
            f"The tensor split on {', '.join(self._devices)} made no progress {when}, so a rank "
            "or the link between them hangs."
        )
