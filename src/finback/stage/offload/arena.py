"""An allocator over the memory that a large step has borrowed from the expert cache."""

import logging
import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from finback.core.units import MIB

ALIGNMENT = 512  # as torch's own blocks have, so that kernels are compiled alike for both
MIN_BYTES = MIB  # smaller tensors are left to torch, which is quicker
# Split-K sums and unpacked weights do not shrink with the step, and crowd a tiny model's loan. What
# they push out fits the plan's allowance for torch's own blocks, so only more is worth a warning.
MIN_WARNED_BYTES = 32 * MIB

_log = logging.getLogger(__name__)


class _Block(NamedTuple):
    """Bytes that were handed out, and are in use until their storage has expired."""

    start: int
    stop: int
    storage: StorageWeakRef


class Arena:
    """Hands out parts of a buffer as tensors. A part is free once no tensor views it.

    Like torch's allocator, it reuses a part at once, so all must be used on one CUDA stream.
    """

    def __init__(self, memory: Tensor) -> None:
        self._storage = memory.untyped_storage()
        self._device = memory.device
        self._blocks: list[_Block] = []  # in the order of their addresses
        self._warned = False
        self.area = range(0)  # the bytes that it may hand out

    @property
    def idle(self) -> bool:
        """Whether no tensor views any of it."""
        return all(block.storage.expired() for block in self._blocks)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor | None:
        """An uninitialised tensor in the first gap that holds it, or None for torch to make one."""
        size = math.prod(shape) * dtype.itemsize
        if size < MIN_BYTES or not self.area:
            return None
        blocks = self._blocks = [block for block in self._blocks if not block.storage.expired()]
        start, index = _aligned(self.area.start), 0
        while index < len(blocks) and start + size > blocks[index].start:
            start, index = _aligned(blocks[index].stop), index + 1
        if start + size > self.area.stop:
            if size >= MIN_WARNED_BYTES and not self._warned:
                self._warned = True
                _log.warning(
                    "A step on %s needs more scratch than it has borrowed, so the process may "
                    "exceed its plan. Lower --chunk if it runs out of memory.",
                    self._device,
                )
            return None
        storage = self._storage[start : start + size]  # an object of its own, whose end shows
        blocks.insert(index, _Block(start, start + size, StorageWeakRef(storage)))
        return torch.empty(0, dtype=dtype, device=self._device).set_(storage).view(shape)


def _aligned(offset: int) -> int:
    return offset + -offset % ALIGNMENT
