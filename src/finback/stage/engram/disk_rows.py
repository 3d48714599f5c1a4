"""A table on the disk, whose rows the host asks for and waits for as it launches a step."""

from concurrent.futures import Executor

import torch
from torch import Tensor

from finback.model.weights import PendingRows
from finback.ops.interface import Ops
from finback.ops.operands import Matrix
from finback.stage.engram.cache import RowCache
from finback.stage.lane import Event


class DiskRows:
    """The `EngramRows` of a table that threads read from its file. No CUDA graph can hold this."""

    def __init__(self, cache: RowCache, asker: Executor) -> None:
        self.cache = cache
        self._asker = asker

    def request(self, ops: Ops, numbers: Tensor, /, *, pauses: bool) -> PendingRows:
        device, count, table = numbers.device, len(numbers), self.cache.table
        on_host, copied = numbers.to("cpu", non_blocking=True), Event(device)
        copied.record()
        read = self._asker.submit(self._read, on_host, copied, pinned=numbers.is_cuda)

        def rows() -> Tensor:
            packed = read.result().to(device, non_blocking=True)
            matrix = Matrix(table.format, (1, count, table.shape[1]), packed.view(1, -1))
            return ops.embed(matrix, torch.arange(count, dtype=torch.int32, device=device))

        return rows

    def _read(self, numbers: Tensor, copied: Event, *, pinned: bool) -> Tensor:
        shape = (len(numbers), self.cache.row_bytes)
        packed = torch.empty(shape, dtype=torch.uint8, device="cpu", pin_memory=pinned)
        copied.synchronize()
        # While kernels compile, steps run none, and the numbers are junk.
        self.cache.gather(numbers.numpy().clip(0, self.cache.table.shape[0] - 1), packed.numpy())
        return packed
