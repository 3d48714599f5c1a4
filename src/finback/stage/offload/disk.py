"""The disk tier: parallel reads of experts from the model's files into pinned memory."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor

from finback.core.errors import ModelFileError
from finback.core.units import MIB
from finback.ops.cpu.launcher import Launcher
from finback.ops.cpu.read_service import ReadService, StoredMatrix
from finback.ops.triton.host_slots import Reads
from finback.stage.loading.reader import READERS
from finback.stage.offload.pinning import PinnedMemory
from finback.stage.offload.source import FileAccess
from finback.weights.direct import BLOCK, DirectReader
from finback.weights.tensors import Bytes, TensorInfo, TensorReader

SPARE_BYTES = 168 * MIB  # of host slots for experts that only pass through RAM: 24 of q2's
MAX_SPARES = 32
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


class DiskTier:
    """The files of a stage's experts, and the service that reads them when the GPU asks.

    After one failed read it refuses every step, since a slot may hold an expert that never came.
    """

    def __init__(
        self,
        layers: Sequence[Sequence[TensorInfo]],
        pinned: PinnedMemory,
        launcher: Launcher,
        *,
        direct: bool,
    ) -> None:
        # The files stay open, so that a model keeps its weights if its file is replaced.
        self._files = DirectReader() if direct else TensorReader()
        self._files.hold(tensor for tensors in layers for tensor in tensors)
        self._failure: str | None = None
        largest = max(sum(map(matrix_bytes, tensors)) for tensors in layers)
        size = max(min(SPARE_BYTES, MAX_SPARES * largest), largest) + SLACK_BYTES
        self._spares = pinned.buffer(size, dtype=torch.uint8)
        experts, bell = max(tensors[0].shape[0] for tensors in layers), pinned.doorbell()
        tables = (torch.zeros(experts, dtype=torch.int32, device=pinned.device) for _ in range(2))
        self._reads = Reads(bell, pinned.buffer(MAX_SPARES, 2, dtype=torch.int32), *tables)
        self.service = ReadService(launcher, bell.words, self._reads.requests)

    def access(
        self, tensors: Sequence[TensorInfo], slots: Sequence[Tensor], *, in_steps: bool
    ) -> FileAccess:
        """Let the GPU ask for a layer's experts, into these host slots or the spare ones."""
        count = (len(self._spares) - SLACK_BYTES) // sum(map(matrix_bytes, tensors))
        spares, matrices = lay_out(self._spares, tensors, count), []
        for tensor, own, shared in zip(tensors, slots, spares, strict=True):
            extent = tensor.extent
            place = (self._files.descriptor(extent.path), extent.offset) if extent else (-1, 0)
            matrices.append(StoredMatrix(*place, own, shared, partial(self._read_slowly, tensor)))
        return FileAccess(self._reads, self.service.add_layer(matrices), spares, in_steps)

    def load(
        self, tensors: Sequence[TensorInfo], experts: Sequence[int], slots: Sequence[Tensor]
    ) -> None:
        """Read the experts into the first host slots, before any step."""
        with ThreadPoolExecutor(READERS, "finback-read") as threads:
            reads = [
                threads.submit(self._files.read_into, row, tensor, expert * len(row))
                for tensor, rows in zip(tensors, slots, strict=True)
                for expert, row in zip(experts, rows.numpy(), strict=True)
            ]
            for read in reads:
                read.result()

    def check(self) -> None:
        """Raise if any read has failed."""
        if self._failure:
            raise ModelFileError(f"{self._failure} Load the model again.")

    def close(self) -> None:
        self._files.close()

    def _read_slowly(self, tensor: TensorInfo, out: Bytes, start: int) -> None:
        """Assemble an installment, do without direct reads, or find out why it cannot be read."""
        try:
            self._files.read_into(out, tensor, start)
        except BaseException as error:  # a kernel has called this, and can pass nothing on
            self._failure = self._failure or str(error) or repr(error)
