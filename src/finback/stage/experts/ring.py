"""A small pinned ring, through which experts that are not pinned pass from the file."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch import Tensor

from finback.core.units import MIB
from finback.stage.reader import READERS, read_into
from finback.weights.checkpoint import TensorInfo

RING_BYTES = 128 * MIB


@dataclass(frozen=True)
class _Entry:
    buffer: Tensor
    vacant: torch.cuda.Event  # once the device has read what was last put here


class Ring:
    def __init__(self, expert_bytes: int) -> None:
        count = max(RING_BYTES // expert_bytes, 1)
        memory = torch.empty(count, expert_bytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        self._entries = deque(_Entry(buffer, torch.cuda.Event()) for buffer in memory)
        self._threads = ThreadPoolExecutor(READERS, "finback-ring")

    def stream(
        self,
        tensors: Sequence[TensorInfo],
        experts: Sequence[int],
        consume: Callable[[int, Sequence[Tensor]], None],
    ) -> None:
        """Read each expert's matrices, and let `consume` queue device work that reads them."""
        sizes = [tensor.nbytes // tensor.shape[0] for tensor in tensors]
        reading: deque[tuple[int, _Entry, list[Tensor], list[Future[None]]]] = deque()

        def consume_oldest() -> None:
            index, entry, parts, reads = reading.popleft()
            for read in reads:
                read.result()
            consume(index, parts)
            entry.vacant.record()

        for index, expert in enumerate(experts):
            # Half of the ring fills while the device drains the other half.
            if len(reading) > (len(self._entries) - 1) // 2:
                consume_oldest()
            self._entries.rotate()
            entry = self._entries[0]
            entry.vacant.synchronize()
            parts = list(entry.buffer[: sum(sizes)].split_with_sizes(sizes))
            reads = [
                self._threads.submit(read_into, part, tensor, expert * len(part))
                for part, tensor in zip(parts, tensors, strict=True)
            ]
            reading.append((index, entry, parts, reads))
        while reading:
            consume_oldest()

    def close(self) -> None:
        self._threads.shutdown()
