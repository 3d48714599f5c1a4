"""Carries pieces between a device and ordinary host memory, through one ring of pinned bytes.

Nobody waits for the device unless the ring is full. Inbound pieces are unloaded by a thread of its
own, since touching fresh memory takes longer than launching a step.
"""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from finback.core.saved_kv import Bytes
from finback.stage.lane import Lane


class _Region(NamedTuple):
    """A part of the ring that a copy is using."""

    place: slice
    wait_until_free: Callable[[], object]


class PinnedStaging:
    """A ring of pinned host memory, through which copies to and from a device are asynchronous.

    Its methods expect the lane to be current.
    """

    def __init__(self, size: int, lane: Lane) -> None:
        self.thread = ThreadPoolExecutor(1, "finback-kv-transfer")
        self._lane = lane
        pinned = lane.cuda_stream is not None and size > 0
        self._ring = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned)
        self._taken: deque[_Region] = deque()  # the oldest first
        self._next = 0

    def to_device(self, shape: tuple[int, ...], load: Callable[[Bytes], None]) -> Tensor:
        """Have `load` fill a piece of this shape, and queue its copy to the device."""
        place, staged = self._make_room(shape)
        load(staged.numpy())
        piece = staged.to(self._lane.device, non_blocking=True, copy=True)
        if (copied := self._lane.mark()) is not None:
            self._taken.append(_Region(place, copied.synchronize))
        return piece

    def to_host(self, piece: Tensor, unload: Callable[[Bytes], None]) -> Future[None]:
        """Queue a piece's copy to the host, where the thread hands it to `unload`."""
        place, staged = self._make_room(piece.shape)
        staged.copy_(piece, non_blocking=True)
        copied = self._lane.mark()

        def arrive() -> None:
            if copied is not None:
                copied.synchronize()
            unload(staged.numpy())

        unloaded = self.thread.submit(arrive)
        self._taken.append(_Region(place, unloaded.exception))
        return unloaded

    def _make_room(self, shape: tuple[int, ...]) -> tuple[slice, Tensor]:
        size = torch.Size(shape).numel()
        start = self._next if self._next + size <= len(self._ring) else 0
        place = slice(start, start + size)
        while any(start < held.stop and held.start < place.stop for held, _ in self._taken):
            self._taken.popleft().wait_until_free()
        self._next = place.stop + -place.stop % 256  # copies are quickest from aligned addresses
        return place, self._ring[place].view(shape)
