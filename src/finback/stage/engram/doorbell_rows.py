"""A table on the disk, whose rows the GPU asks for itself, through a doorbell.

One kernel rings as the step starts, and another waits before the layer that needs the rows. So a
CUDA graph holds both, and the host launches the next step meanwhile.

Rows that did not come are NaN. The next stage or another rank may use a step's results before this
stage is checked, and must sample no token from them.
"""

import math

import torch
from torch import Tensor

from finback.core.errors import EngineError, ModelFileError
from finback.model.weights import PendingRows
from finback.ops.cpu.callback_service import CallbackService
from finback.ops.cpu.launcher import Launcher as CpuLauncher
from finback.ops.interface import Ops
from finback.ops.operands import Matrix
from finback.ops.triton.doorbell import await_answer, ring_with
from finback.ops.triton.launcher import Launcher
from finback.stage.engram.disk_rows import DiskRows
from finback.stage.offload.pinning import PinnedMemory
from finback.stage.runner.footprint import PROMPT_GRAPH_SIZES

MAX_TOKENS = PROMPT_GRAPH_SIZES[-1]  # of a step that rings, which every CUDA graph's step must
NAN_BYTE = 0xFF  # A row of these decodes to NaN in every format.


class DoorbellRows:
    """The `EngramRows` of a table with so many `columns`, for `service` to read.

    A doorbell has one request open, in buffers of a fixed size. So a step that pauses for others,
    or is longer than any graph's, goes to `by_host`.
    """

    def __init__(
        self,
        by_host: DiskRows,
        columns: int,
        launch: Launcher,
        pinned: PinnedMemory,
        launcher: CpuLauncher,
    ) -> None:
        most, table = MAX_TOKENS * columns, by_host.cache.table
        self._by_host = by_host
        self._launch = launch
        self._bell = pinned.doorbell()
        self._numbers = pinned.buffer(most, dtype=torch.int32)
        self._packed = pinned.buffer(most, by_host.cache.row_bytes, dtype=torch.uint8)
        self._answer = Matrix(table.format, (1, most, table.shape[1]), self._packed.view(1, -1))
        self._in_order = torch.arange(most, dtype=torch.int32, device=pinned.device)
        self._failure: str | None = None
        self.service = CallbackService(launcher, self._bell.words, self._read)

    def request(self, ops: Ops, numbers: Tensor, /, *, pauses: bool) -> PendingRows:
        count = len(numbers)
        if pauses or count > len(self._numbers):
            return self._by_host.request(ops, numbers, pauses=pauses)
        # A step that skipped the layer, or failed before it, has left its request open.
        await_answer(self._launch, self._bell)
        ring_with(self._launch, self._bell, numbers, self._numbers)

        def rows() -> Tensor:
            await_answer(self._launch, self._bell)
            values = ops.embed(self._answer, self._in_order[:count])
            return values.masked_fill_(self._bell.broken(), math.nan)

        return rows

    def check(self) -> None:
        """Raise if any step has gone on without its rows, which has spoilt its KV cache."""
        if self._failure:
            raise ModelFileError(f"{self._failure} Load the model again.")
        if self._bell.gave_up:
            raise EngineError(
                f"{self._launch.device} waited about a minute for the disk to deliver Engram's "
                "rows, and gave up. Load the model again."
            )

    def _read(self, count: int) -> None:
        packed = self._packed.numpy()[:count]
        try:
            self._by_host.cache.gather(self._numbers.numpy()[:count], packed)
        except BaseException as error:  # a kernel has called this, and can pass nothing on
            self._failure = self._failure or str(error) or repr(error)
            packed.fill(NAN_BYTE)
