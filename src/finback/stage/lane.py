"""A device's queues of work: CUDA streams, their events and their timing.

The CPU does its work as it is issued, so there nothing here queues or waits. Code that takes its
CUDA streams from this module therefore runs unchanged in Triton's interpreter.
"""

import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


class Lane:
    """A device and its main CUDA stream. Consecutive stages on one device share a lane."""

    def __init__(self, device: str) -> None:
        self.device = torch.device(device)
        self.cuda_stream = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None
        self._buffers: weakref.WeakValueDictionary[str, Tensor] = weakref.WeakValueDictionary()

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make the device and the CUDA stream current, in whichever thread enters."""
        if self.cuda_stream is None:
            yield
            return
        # `torch.cuda.stream` does the same in several times as long, and this is on a token's path.
        with torch.cuda.device(self.cuda_stream.device_index):
            previous = torch.accelerator.current_stream(self.cuda_stream.device_index)
            torch.accelerator.set_stream(self.cuda_stream)
            try:
                yield
            finally:
                torch.accelerator.set_stream(previous)

    def shared_buffer(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """The named buffer that the lane's stages share. It lives while any of them holds it."""
        buffer = self._buffers.get(name)
        if buffer is None:
            buffer = self._buffers[name] = torch.zeros(shape, dtype=dtype, device=self.device)
        return buffer

    def mark(self) -> torch.cuda.Event | None:
        """An event after all that is queued so far. The CPU has nothing to wait for."""
        return None if self.cuda_stream is None else self.cuda_stream.record_event()

    def drain(self) -> None:
        """Block until the device has done all that is queued on the lane."""
        if self.cuda_stream is not None:
            self.cuda_stream.synchronize()


class Event:
    """A point in a CUDA stream, for the host or another CUDA stream to wait for."""

    def __init__(self, device: torch.device) -> None:
        self._cuda_event = torch.cuda.Event() if device.type == "cuda" else None

    def record(self) -> None:
        """Place the event after all that the current CUDA stream has queued."""
        if self._cuda_event is not None:
            self._cuda_event.record()

    def wait(self) -> None:
        """Make the current CUDA stream wait for the event. The host goes on."""
        if self._cuda_event is not None:
            torch.cuda.current_stream().wait_event(self._cuda_event)

    def synchronize(self) -> None:
        """Block the host until the device reaches the event, if it was ever recorded."""
        if self._cuda_event is not None:
            self._cuda_event.synchronize()


class SideLane:
    """A second CUDA stream, whose work overlaps that of the current one.

    It forks from the current CUDA stream and not from a lane's, because a CUDA graph is captured
    on a CUDA stream of its own.
    """

    def __init__(self, device: torch.device, priority: int) -> None:
        self._device = device
        self._cuda_stream = None
        if device.type == "cuda":
            self._cuda_stream = torch.cuda.Stream(device, priority=priority)

    @contextmanager
    def fork(self) -> Iterator[None]:
        """Queue the block's work here, to start after all that the current CUDA stream holds."""
        if self._cuda_stream is None:
            yield
            return
        self._cuda_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._cuda_stream):
            yield

    def mark(self) -> Event:
        """An event after all that the side lane has queued. Call it inside `fork`."""
        event = Event(self._device)
        event.record()
        return event

    def drain(self) -> None:
        """Block until the device has done all that is queued here."""
        if self._cuda_stream is not None:
            self._cuda_stream.synchronize()


def device_seconds(device: torch.device, work: Callable[[], object], repeats: int = 4) -> float:
    """The device's time for one call of `work`. A GPU's is the mean of `repeats` warm calls."""
    if device.type != "cuda":
        started = time.perf_counter()
        work()
        return time.perf_counter() - started
    begun, ended = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    work()
    begun.record()
    for _ in range(repeats):
        work()
    ended.record()
    ended.synchronize()
    return float(begun.elapsed_time(ended)) / 1000 / repeats
