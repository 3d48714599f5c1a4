"""Opens a stage's Engram tables, and owns their memory, files and threads.

| RAM has room for | A step's rows | A decode's CUDA graph |
|---|---|---|
| The tables | Are gathered by the device, over the bus on a GPU | Is whole |
| Less | Are read by threads, while the layers before run | Is cut to ask, and to wait |
"""

import logging
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack

import torch
from torch import Tensor

from finback.core.placement import StagePlacement
from finback.model.weights import EngramRows, PendingRows, ResidentRows
from finback.ops.backend import BACKENDS
from finback.ops.interface import Ops
from finback.ops.operands import Matrix
from finback.stage.engram.cache import RowCache
from finback.stage.engram.reader import RowReader
from finback.stage.lane import Event
from finback.stage.loading.reader import open_reader
from finback.stage.offload.pinning import PinnedMemory
from finback.weights.checkpoint import Checkpoint, TensorInfo

OnHost = Callable[[Callable[[], None]], None]  # as `GraphRecorder.on_host`

_log = logging.getLogger(__name__)


class DiskRows:
    """The `EngramRows` of a table that is read from its file."""

    def __init__(
        self, table: TensorInfo, cache: RowCache, asker: Executor, on_host: OnHost
    ) -> None:
        self.cache = cache
        self._table = table
        self._asker = asker
        self._on_host = on_host

    def request(self, ops: Ops, numbers: Tensor) -> PendingRows:
        reads: list[Future[Tensor]] = []  # the latest, since a graph's every replay starts one

        def start() -> None:
            on_host, copied = numbers.to("cpu", non_blocking=True), Event(numbers.device)
            copied.record()
            reads[:] = [self._asker.submit(self._read, on_host, copied, pinned=numbers.is_cuda)]

        def rows() -> Tensor:
            count, (_, width) = len(numbers), self._table.shape
            packed = numbers.new_empty(count, self.cache.row_bytes, dtype=torch.uint8)

            def finish() -> None:
                packed.copy_(reads.pop().result(), non_blocking=True)

            self._on_host(finish)
            matrix = Matrix(self._table.format, (1, count, width), packed.view(1, -1))
            return ops.embed(matrix, torch.arange(count, dtype=torch.int32, device=packed.device))

        self._on_host(start)
        return rows

    def _read(self, numbers: Tensor, copied: Event, *, pinned: bool) -> Tensor:
        shape = (len(numbers), self.cache.row_bytes)
        packed = torch.empty(shape, dtype=torch.uint8, device="cpu", pin_memory=pinned)
        copied.synchronize()
        # While kernels compile, steps run none, and the numbers are junk.
        self.cache.gather(numbers.numpy().clip(0, self._table.shape[0] - 1), packed.numpy())
        return packed


class EngramTables:
    """A stage's tables, by the layer that reads each. A V4 stage has none."""

    def __init__(self, checkpoint: Checkpoint, placement: StagePlacement) -> None:
        specs = (checkpoint.config.layer(layer).engram for layer in placement.layers)
        layers = [spec.layer for spec in specs if spec]
        self._tables = dict(zip(layers, checkpoint.require_tables(placement.layers), strict=True))
        self._placement = placement
        self._device = torch.device(placement.device)
        self._owned = ExitStack()

    def open(self, on_host: OnHost) -> dict[int, EngramRows]:
        """Hold the tables in the host memory that the plan has given them."""
        tables = list(self._tables.values())
        if not tables:
            return {}
        whole = self._placement.engram_bytes >= sum(table.nbytes for table in tables)
        opened = (self._in_ram(tables) if whole else None) or self._on_disk(tables, on_host)
        return dict(zip(self._tables, opened, strict=True))

    def close(self) -> None:
        """Stop the reads, and free the memory. No kernel may still be reading it."""
        self._owned.close()

    def _in_ram(self, tables: list[TensorInfo]) -> list[EngramRows] | None:
        if self._device.type == "cpu":
            with open_reader(self._device) as read:
                held = list(map(read, tables))
        elif BACKENDS[self._placement.backend].can_offload:
            memory = PinnedMemory(self._device, copies=self._placement.pin_copies)
            self._owned.callback(memory.close)
            held = memory.pin(tables) or []
            if not held:
                _log.warning("The driver would not pin Engram's tables, so they stay on the disk.")
                return None
        else:
            return None
        return [
            ResidentRows(Matrix(table.format, (1, table.shape[0], table.shape[1]), data[None]))
            for table, data in zip(tables, held, strict=True)
        ]

    def _on_disk(self, tables: list[TensorInfo], on_host: OnHost) -> list[EngramRows]:
        own = self._owned.enter_context
        reader = own(RowReader(tables))
        # A decode's requests must not queue behind those of a prompt that it overtakes.
        askers = own(ThreadPoolExecutor(2 * len(tables), "finback-engram"))
        budget = self._placement.engram_bytes // len(tables)
        return [
            DiskRows(table, RowCache(table, budget, reader), askers, on_host) for table in tables
        ]
