"""Threads that answer a GPU's doorbells (`ops/doorbell.py`) in compiled code, without the GIL.

A GPU waits for them in every layer, so they spin while requests come, and sleep for ever longer
once those stop. A request runs as *phases*, each a launch of one kernel. Any thread takes the next
item of any phase, and whichever finishes the last one starts the next phase. So no thread leads,
and one that is asleep or descheduled holds up only the item that it has taken.
"""

import os
import threading
import time
from collections.abc import Sequence

import torch
from torch import Tensor

from finback.core import cgroups
from finback.ops import doorbell
from finback.ops.cpu.arguments import Count, Longs
from finback.ops.cpu.atomics import acquire, call, increment, libc, release, swap_if
from finback.ops.cpu.launcher import Bound, Launcher
from finback.ops.cpu.values import Pointer, Value, i64
from finback.ops.cpu.writer import Writer

SPIN_NANOSECONDS = 2_000_000  # longer than any GPU takes from one layer's experts to the next's
NAP_DIVISOR = 32  # after that, a nap lasts this fraction of the time since the last request
NAP_MICROSECONDS = 2000  # the longest, for each thread, so that an idle process wakes 500 times a s
SPARED_CORES = 2  # for the threads that launch steps and serve requests
MAX_THREADS = 32  # more would only wait for the RAM

MAX_PHASES = 8
_LAUNCH_WORDS = 32  # a kernel's address, an unused word, and then its operands

# A service's words. Items are numbered on from one phase and request to the next, so a thread that
# has read a stale number cannot take one.
_BELL, _LAUNCHES, _PHASES = range(3)
_TAKEN, _PHASE, _BASE, _STARTED = range(8, 12)
_NEXT, _LIMIT = 16, 17
_DONE = 24
_ITEMS = 32
_SERVICE_WORDS = _ITEMS + MAX_PHASES


class Service:
    """One doorbell, and for each layer the kernels that answer it."""

    def __init__(self, bell: Tensor) -> None:
        self.bell = bell
        self.words = torch.zeros(_SERVICE_WORDS, dtype=torch.int64, device="cpu")
        # Each phase's number of items. The first has one, which must give some to all the others.
        self.items = self.words[_ITEMS:]
        self._layers: list[Sequence[Bound]] = []

    def add(self, phases: Sequence[Bound]) -> int:
        """Adds a layer's phases, and returns the number by which a request names it."""
        self._layers.append(phases)
        return len(self._layers) - 1

    def link(self) -> None:
        """Loads the kernels, and tabulates their launches for the threads."""
        rows = [
            [[bound.kernel.load(), 0, *bound.words[2:]] for bound in phases]
            for phases in self._layers
        ]
        padded = [[words + [0] * (_LAUNCH_WORDS - len(words)) for words in row] for row in rows]
        self._launches = torch.tensor(padded, dtype=torch.int64, device="cpu")
        _, phases, words = self._launches.shape
        assert phases <= MAX_PHASES
        assert words == _LAUNCH_WORDS
        self.words[_BELL], self.words[_LAUNCHES] = self.bell.data_ptr(), self._launches.data_ptr()
        self.words[_PHASES], self.items[0] = phases, 1


def default_threads() -> int:
    """The number of responders: torch's threads, less some cores for the rest of the process.

    Threads that spin through a CPU quota would stop the whole process until its next period.
    """
    cores = min([len(os.sched_getaffinity(0)), *cgroups.cpu_quotas()])
    return max(min(torch.get_num_threads(), cores - SPARED_CORES, MAX_THREADS), 1)


class Responders:
    """The threads that answer some services, of which the earlier ones come first."""

    def __init__(self, launcher: Launcher, services: Sequence[Service], threads: int) -> None:
        self._services = services
        for service in services:
            service.link()
        addresses = [service.words.data_ptr() for service in services]
        self._addresses = torch.tensor(addresses, dtype=torch.int64, device="cpu")
        self._stop = torch.zeros(1, dtype=torch.int64, device="cpu")
        self._kernel = launcher.kernel(respond, services=len(services))
        self._kernel.load()
        self._threads = [
            threading.Thread(target=self._run, name="finback-responder", daemon=True)
            for _ in range(threads)
        ]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        """Ends the threads. No GPU may still be waiting for an answer."""
        self._stop.fill_(1)
        for thread in self._threads:
            thread.join()

    def _run(self) -> None:
        functions = map(libc, ("clock_gettime", "sched_yield", "usleep"))
        longest_nap = NAP_MICROSECONDS * len(self._threads)
        self._kernel.run_alone(self._addresses, self._stop, longest_nap, *functions)


def respond(
    k: Writer,
    _: Value,
    addresses: Longs,
    stop: Longs,
    longest_nap: Count,
    clock_gettime: Count,
    sched_yield: Count,
    usleep: Count,
    *,
    services: int,
) -> None:
    """One thread's whole life: it takes requests and their items until `stop` is set."""
    all_words = [k.pointer(addresses[number], i64) for number in range(services)]
    seen, active_at = k.variable(k.index(0)), k.variable(_now(k, clock_gettime))
    with k.repeat_while(lambda: acquire(stop).equals(0)):
        idle, offered = k.variable(k.index(1)), k.index(0)
        for words in all_words:
            _take_request(k, words, clock_gettime)
            item, limit = acquire(words + _NEXT), acquire(words + _LIMIT)
            offered += limit
            with k.when((item < limit) & (idle.value > 0)):
                idle.value = k.index(0)
                with k.when(swap_if(words + _NEXT, item, item + 1)):
                    _run_item(k, words, item, clock_gettime)
        with k.when(idle.value > 0):
            now = _now(k, clock_gettime)
            active_at.value = offered.equals(seen.value).where(active_at.value, now)
            seen.value, quiet = offered, now - active_at.value
            with k.when(quiet < SPIN_NANOSECONDS):
                call(k, sched_yield)  # which lets any other program have the core
            with k.when(quiet >= SPIN_NANOSECONDS):
                call(k, usleep, (quiet // (1000 * NAP_DIVISOR)).at_most(longest_nap))


def _take_request(k: Writer, words: Pointer, clock_gettime: Value) -> None:
    """Starts a request's first phase, if one has come and the one before it has been answered."""
    bell = k.pointer(words[_BELL], i64)
    answered, rung = acquire(bell + doorbell.ANSWERED), acquire(bell + doorbell.RUNG)
    with k.when(rung > answered), k.when(swap_if(words + _TAKEN, answered, rung)):
        words[_STARTED] = _now(k, clock_gettime)
        _start_phase(words, bell[doorbell.LAYER] * words[_PHASES])


def _start_phase(words: Pointer, phase: Value) -> None:
    """Offers a phase's items. Phases are numbered through all layers."""
    base = words[_LIMIT]
    words[_PHASE], words[_BASE] = phase, base
    release(words + _LIMIT, base + words[phase % words[_PHASES] + _ITEMS])


def _run_item(k: Writer, words: Pointer, item: Value, clock_gettime: Value) -> None:
    """Runs an item that this thread has taken. Its phase cannot end before it does."""
    phase, limit, number = words[_PHASE], words[_LIMIT], item - words[_BASE]
    launch = k.pointer(words[_LAUNCHES], i64) + phase * _LAUNCH_WORDS
    own = k.scratch(i64, _LAUNCH_WORDS)
    own[0] = launch[0, _LAUNCH_WORDS]
    own[0], own[1] = number, number + 1
    call(k, launch[0], own)
    with k.when(increment(words + _DONE).equals(limit)):
        was_last = ((phase + 1) % words[_PHASES]).equals(0)
        with k.when(was_last ^ 1):
            _start_phase(words, phase + 1)
        with k.when(was_last):
            bell = k.pointer(words[_BELL], i64)
            bell[doorbell.NANOSECONDS] = _now(k, clock_gettime) - words[_STARTED]
            release(bell + doorbell.ANSWERED, words[_TAKEN])


def _now(k: Writer, clock_gettime: Value) -> Value:
    """The monotonic clock, in nanoseconds."""
    timespec = k.scratch(i64, 2)
    call(k, clock_gettime, time.CLOCK_MONOTONIC, timespec)
    return timespec[0] * 1_000_000_000 + timespec[1]
