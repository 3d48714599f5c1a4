"""Sends known values through each collective, before any weights load.

Direct copies between GPUs hang or deliver junk on some boards, and no library notices the junk.
"""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from finback.core.errors import DeviceError
from finback.ops.interface import CAPTURE_PRIORITY
from finback.stage.lane import Lane
from finback.stage.runner.cuda_graphs import GraphRecorder
from finback.stage.tensor_parallel.exchange import Exchange

SIZES = (2**9, 2**17)  # values for each pair of ranks; NCCL has a protocol for small and for large
REPLAYS = 2

_Map = Callable[[Tensor], Tensor]


class SelfTest:
    """One rank's part in the test. All ranks run it at the same time."""

    def __init__(self, exchange: Exchange, lane: Lane) -> None:
        self._exchange = exchange
        self._lane = lane
        self._doing = "connecting"

    def run(self, folder: Path) -> None:
        """Connect the exchange and check it, or raise a `DeviceError`."""
        try:
            with self._lane.current():
                self._exchange.connect(folder)
                for size in SIZES:
                    self._check_all(size)
        except RuntimeError as error:
            first_line = str(error).strip().partition("\n")[0]
            raise self.failure(f"failed ({first_line})") from None

    def failure(self, what: str) -> DeviceError:
        """The error for a fault in the part of the test that is under way."""
        exchange = self._exchange
        message = (
            f"The tensor split's self-test failed on rank {exchange.shard.rank} "
            f"({exchange.device}): {self._doing} over {exchange.library} {what}."
        )
        if exchange.device.type == "cuda":
            message += (
                " NCCL_P2P_DISABLE=1 avoids direct copies between GPUs, which an IOMMU can break, "
                "and NCCL_DEBUG=INFO says more. A container needs a large /dev/shm. "
                "Without --tensor-parallel, the layers are split instead."
            )
        return DeviceError(message)

    def _check_all(self, size: int) -> None:
        exchange, rank = self._exchange, self._exchange.shard.rank
        collectives: dict[str, tuple[_Map, _Map]] = {
            # Each maps a rank's rows to its result, and all ranks' rows to the right result.
            "an all-gather": (exchange.gather, lambda sent: sent),
            "an all-to-all": (exchange.all_to_all, lambda sent: sent[:, rank]),
            "a broadcast": (exchange.broadcast, lambda sent: sent[0]),
        }
        for name, (collective, expect) in collectives.items():
            sent = self._pattern(size, 0)
            rows = sent[rank].to(exchange.device, copy=True)
            self._doing = f"{name} of {rows.nbytes:,} bytes"
            self._compare(collective(rows), expect(sent))
            if self._lane.cuda_stream is not None:
                self._doing += " in a CUDA graph"
                self._check_replays(collective, expect, rows)

    def _check_replays(self, collective: _Map, expect: _Map, rows: Tensor) -> None:
        """Capture a collective and replay it on new values.

        The graph is freed on return, since freeing one during the next capture would spoil that.
        """
        capturing = torch.cuda.Stream(rows.device, priority=CAPTURE_PRIORITY)
        with torch.cuda.stream(capturing), GraphRecorder().capturing() as replay:
            result = collective(rows)
        for seed in range(1, 1 + REPLAYS):
            sent = self._pattern(rows.shape[1], seed)
            rows.copy_(sent[self._exchange.shard.rank])
            replay()
            self._compare(result, expect(sent))

    def _pattern(self, size: int, seed: int) -> Tensor:
        """What every rank sends, as f32 [ranks, ranks, size] on the host."""
        ranks, generator = self._exchange.shard.ranks, torch.Generator("cpu").manual_seed(seed)
        return torch.rand(ranks, ranks, size, generator=generator, device="cpu")

    def _compare(self, found: Tensor, expected: Tensor) -> None:
        if wrong := int((found.cpu() != expected).sum()):
            raise self.failure(f"delivered {wrong:,} wrong values")
