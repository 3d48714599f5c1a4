"""The disk tier: parallel reads of experts from the model's files into pinned memory."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager

import torch
from torch import Tensor

from finback.core.errors import ModelFileError
from finback.core.units import MIB
from finback.stage.lane import Event
from finback.stage.loading.reader import READERS
from finback.weights.direct import BLOCK, DirectReader
from finback.weights.tensors import TensorInfo, TensorReader

HALF_BYTES = 64 * MIB  # of the ring
SLACK_BYTES = 3 * BLOCK  # that `lay_out` may skip


def matrix_bytes(tensor: TensorInfo) -> int:
    """The size of one expert's matrix."""
    return tensor.nbytes // tensor.shape[0]


def lay_out(memory: Tensor, tensors: Sequence[TensorInfo], count: int) -> list[Tensor]:
    """Views of `memory` for so many experts' gate, up and down, each u8 [count, bytes].

    Each starts as far into a block as it does in the file, so that direct reads need no copy.
    """
    matrices, start = [], 0
    for tensor in tensors:
        offset = tensor.extent.offset if tensor.extent else 0
        start += (offset - memory.data_ptr() - start) % BLOCK
        size = matrix_bytes(tensor)
        matrices.append(memory[start : start + count * size].view(count, size))
        start += count * size
    return matrices


class Disk:
    """Reads experts on a pool of threads. After one failure it refuses all further work.

    A slot may by then be recorded as holding an expert that never came.
    """

    def __init__(self, tensors: Sequence[TensorInfo], *, direct: bool) -> None:
        self._threads = ThreadPoolExecutor(READERS, "finback-disk")
        # The files stay open, so that a model keeps its weights if its file is replaced.
        self._files = DirectReader() if direct else TensorReader()
        self._files.hold(tensors)
        self._failure: str | None = None
        self.experts_read = 0

    def check(self) -> None:
        if self._failure:
            raise ModelFileError(self._failure)

    @contextmanager
    def reading(
        self, tensors: Sequence[TensorInfo], places: dict[int, int], matrices: Sequence[Tensor]
    ) -> Iterator[None]:
        """Read each expert of `places` into that row of the matrices, while the block runs."""
        self.check()
        reads: list[Future[None]] = []
        arrays = [matrix.numpy() for matrix in matrices]
        try:
            for expert, place in places.items():
                for tensor, rows in zip(tensors, arrays, strict=True):
                    start = expert * matrix_bytes(tensor)
                    read = self._threads.submit(self._files.read_into, rows[place], tensor, start)
                    reads.append(read)
            yield
            for read in reads:
                read.result()
        except BaseException as error:
            cause = error if isinstance(error, ModelFileError) else "A read of experts was cut off."
            self._failure = self._failure or f"{cause} Load the model again."
            for read in reads:
                read.cancel()
            wait(reads)
            raise
        self.experts_read += len(places)

    def read(
        self, tensors: Sequence[TensorInfo], places: dict[int, int], matrices: Sequence[Tensor]
    ) -> None:
        with self.reading(tensors, places, matrices):
            pass

    def close(self) -> None:
        self._threads.shutdown()
        self._files.close()


class Ring:
    """A pinned double buffer for experts that only pass through RAM.

    The disk fills one half while the GPU reads the other.
    """

    def __init__(self, disk: Disk, expert_bytes: int, device: torch.device) -> None:
        half = max(HALF_BYTES, expert_bytes + SLACK_BYTES)
        pinned = device.type == "cuda"
        self._disk = disk
        self._memory = torch.empty(2, half, dtype=torch.uint8, device="cpu", pin_memory=pinned)
        self._consumed = [Event(device), Event(device)]  # when the GPU has read each half
        self._half = 0

    def matrices(self, tensors: Sequence[TensorInfo]) -> list[Tensor]:
        """The current half, as rows for a layer's experts."""
        count = (self._memory.shape[1] - SLACK_BYTES) // sum(map(matrix_bytes, tensors))
        return lay_out(self._memory[self._half], tensors, count)

    def read_groups(
        self,
        tensors: Sequence[TensorInfo],
        experts: Sequence[int],
        consume: Callable[[dict[int, int], Sequence[Tensor]], None],
    ) -> None:
        """Read the experts in groups, and let `consume` queue device work that reads each group.

        `consume` gets each expert's row, and the matrices.
        """
        while experts:
            self._half = 1 - self._half
            self._consumed[self._half].synchronize()
            matrices = self.matrices(tensors)
            group, experts = experts[: len(matrices[0])], experts[len(matrices[0]) :]
            places = {expert: place for place, expert in enumerate(group)}
            self._disk.read(tensors, places, matrices)
            consume(places, matrices)
            self._consumed[self._half].record()
