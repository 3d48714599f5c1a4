"""Opens a stage's Engram tables, and owns their memory, files and threads.

| The tables are | A step's rows |
|---|---|
| In RAM | Are gathered by the device, over the bus on a GPU |
| On the disk | Are read by threads while the layers before run. A GPU asks through a doorbell |
"""

from __future__ import annotations

import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import TYPE_CHECKING

import torch

from finback.core.placement import StagePlacement
from finback.model.weights import EngramRows, ResidentRows
from finback.ops.backend import BACKENDS
from finback.ops.interface import Ops
from finback.ops.operands import Matrix
from finback.stage.engram.cache import RowCache
from finback.stage.engram.disk_rows import DiskRows
from finback.stage.engram.reader import RowReader
from finback.stage.loading.reader import open_reader
from finback.weights.checkpoint import Checkpoint

if TYPE_CHECKING:
    from finback.stage.engram.doorbell_rows import DoorbellRows
    from finback.stage.offload.pinning import PinnedMemory

_log = logging.getLogger(__name__)


class EngramTables:
    """A stage's tables, by the layer that reads each. A V4 stage has none."""

    def __init__(self, checkpoint: Checkpoint, placement: StagePlacement) -> None:
        specs = (checkpoint.config.layer(layer).engram for layer in placement.layers)
        self._specs = [spec for spec in specs if spec]
        self._tables = checkpoint.require_tables(placement.layers)
        self._placement = placement
        self._device = torch.device(placement.device)
        self._reads_host = BACKENDS[placement.backend].can_offload  # by its kernels, if pinned
        self.disk_rows = 0  # the most that one token reads from the disk, once they are open
        self._doorbells: list[DoorbellRows] = []
        self._owned = ExitStack()

    def open(self, ops: Ops) -> dict[int, EngramRows]:
        """Hold the tables in the host memory that the plan has given them."""
        if not self._tables:
            return {}
        whole = self._placement.engram_bytes >= sum(table.nbytes for table in self._tables)
        opened = (self._in_ram() if whole else None) or self._on_disk(ops)
        return {spec.layer: rows for spec, rows in zip(self._specs, opened, strict=True)}

    def check(self) -> None:
        """Raise if a step that has been waited for, or any before it, lacked its rows."""
        for rows in self._doorbells:
            rows.check()

    def close(self) -> None:
        """Stop the reads, and free the memory. No kernel may still be reading it."""
        self._owned.close()
        self._doorbells = []

    def _in_ram(self) -> list[EngramRows] | None:
        if self._device.type == "cpu":
            with open_reader(self._device) as read:
                held = list(map(read, self._tables))
        elif self._reads_host:
            held = self._pinned_memory().pin(self._tables) or []
            if not held:
                _log.warning("The driver would not pin Engram's tables, so they stay on the disk.")
                return None
        else:
            return None
        return [
            ResidentRows(Matrix(table.format, (1, table.shape[0], table.shape[1]), data[None]))
            for table, data in zip(self._tables, held, strict=True)
        ]

    def _on_disk(self, ops: Ops) -> list[EngramRows]:
        own, tables = self._owned.enter_context, self._tables
        reader = own(RowReader(tables))
        self.disk_rows = sum(len(spec.primes) for spec in self._specs)
        # A decode's requests must not queue behind those of a prompt that it overtakes.
        askers = own(ThreadPoolExecutor(2 * len(tables), "finback-engram"))
        budget = self._placement.engram_bytes // len(tables)
        by_host = [DiskRows(RowCache(table, budget, reader), askers) for table in tables]
        return list(self._with_doorbells(ops, by_host) if self._reads_host else by_host)

    def _with_doorbells(self, ops: Ops, by_host: list[DiskRows]) -> list[DoorbellRows]:
        # A CPU install has no Triton, and most stages on a GPU need no LLVM.
        from finback.ops.cpu.launcher import Launcher
        from finback.ops.cpu.responders import Responders
        from finback.ops.triton.backend import TritonOps
        from finback.stage.engram.doorbell_rows import DoorbellRows

        assert isinstance(ops, TritonOps), "no other backend can ring"
        pinned, launcher = self._pinned_memory(), Launcher()
        self._doorbells = [
            DoorbellRows(rows, len(spec.primes), ops.launch, pinned, launcher)
            for rows, spec in zip(by_host, self._specs, strict=True)
        ]
        services = [rows.service for rows in self._doorbells]
        self._owned.callback(Responders(launcher, services, threads=len(services)).close)
        return self._doorbells

    def _pinned_memory(self) -> PinnedMemory:
        from finback.stage.offload.pinning import PinnedMemory  # which needs Triton too

        memory = PinnedMemory(self._device, copies=self._placement.pin_copies)
        self._owned.callback(memory.close)
        return memory
