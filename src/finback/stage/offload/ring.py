"""A small pinned ring, through which experts that are not pinned pass from the file."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from finback.core.units import MIB
from finback.stage.loading.reader import READERS
from finback.weights.tensors import TensorInfo, TensorReader

HALF_BYTES = 64 * MIB


class Ring:
    """Two halves: threads fill one from the file while the device drains the other."""

    def __init__(self, tensors: Sequence[TensorInfo]) -> None:
        # Room for at least one expert's three matrices, however large.
        half = max(HALF_BYTES, *(3 * tensor.nbytes // tensor.shape[0] for tensor in tensors))
        self._memory = torch.empty(2, half, dtype=torch.uint8, device="cpu", pin_memory=True)
        self._vacant = [torch.cuda.Event(), torch.cuda.Event()]
        self._half = 0
        self._threads = ThreadPoolExecutor(READERS, "finback-ring")
        # Kept open, so that a model whose file is replaced goes on with the weights it began with.
        self._files = TensorReader()
        self._files.hold(tensors)

    def stream(
        self,
        tensors: Sequence[TensorInfo],
        experts: Sequence[int],
        consume: Callable[[range, Sequence[Tensor]], None],
    ) -> None:
        """Read the experts in groups, and let `consume` queue device work that reads each group.

        It gets the group's indices in `experts`, and for each tensor their matrices in a row.
        """
        sizes = [tensor.nbytes // tensor.shape[0] for tensor in tensors]
        together = self._memory.shape[1] // sum(sizes)
        for first in range(0, len(experts), together):
            group = experts[first : first + together]
            self._half = 1 - self._half
            self._vacant[self._half].synchronize()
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
            self._vacant[self._half].record()

    def close(self) -> None:
        self._threads.shutdown()
        self._files.close()
