"""The way from the file to the GPU for offloaded experts that are not pinned."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from finback.core.units import MIB
from finback.stage.lane import Event
from finback.stage.loading.reader import READERS
from finback.weights.tensors import TensorInfo, TensorReader

HALF_BYTES = 64 * MIB


class Ring:
    """A pinned double buffer: threads fill one half from the file while the GPU reads the other."""

    def __init__(self, tensors: Sequence[TensorInfo], device: torch.device) -> None:
        # A half holds at least one expert's three matrices, however large.
        half = max(HALF_BYTES, *(3 * tensor.nbytes // tensor.shape[0] for tensor in tensors))
        pinned = device.type == "cuda"
        self._memory = torch.empty(2, half, dtype=torch.uint8, device="cpu", pin_memory=pinned)
        self._consumed = [Event(device), Event(device)]  # when the GPU has read each half
        self._half = 0
        self._threads = ThreadPoolExecutor(READERS, "finback-ring")
        # The files stay open, so that a model keeps its weights if its file is replaced.
        self._files = TensorReader()
        self._files.hold(tensors)

    def read_groups(
        self,
        tensors: Sequence[TensorInfo],
        experts: Sequence[int],
        consume: Callable[[range, Sequence[Tensor]], None],
    ) -> None:
        """Read the experts in groups, and let `consume` queue device work that reads each group.

        `consume` gets the group's indices in `experts`, and each tensor's matrices end to end.
        """
        sizes = [tensor.nbytes // tensor.shape[0] for tensor in tensors]
        group_size = self._memory.shape[1] // sum(sizes)
        for first in range(0, len(experts), group_size):
            group = experts[first : first + group_size]
            self._half = 1 - self._half
            self._consumed[self._half].synchronize()
            room = self._memory[self._half, : len(group) * sum(sizes)]
            parts = room.split_with_sizes([len(group) * size for size in sizes])
            reads = []
            for tensor, size, part in zip(tensors, sizes, parts, strict=True):
                view = part.numpy()
                for place, expert in enumerate(group):
                    piece = view[place * size : (place + 1) * size]
                    reads.append(
                        self._threads.submit(self._files.read_into, piece, tensor, expert * size)
                    )
            for read in reads:
                read.result()
            consume(range(first, first + len(group)), parts)
            self._consumed[self._half].record()

    def close(self) -> None:
        self._threads.shutdown()
        self._files.close()
