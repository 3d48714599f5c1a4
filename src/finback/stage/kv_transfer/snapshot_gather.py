"""Takes snapshots inside a step that replays a CUDA graph.

A snapshot far from its span's end needs values that never reach the rings. A graph cannot be told
from which tokens to copy them, so it gathers them by indices that it reads on the device.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from finback.model.kv_cache import KVCache
from finback.ops.operands import Recent
from finback.stage.runner.inputs import send


class SnapshotGather:
    """Buffers for the tokens before each of up to `count` places in a step, in every layer."""

    def __init__(self, kv_cache: KVCache, count: int, device: torch.device) -> None:
        self.count = count
        self._indices: dict[int, Tensor] = {}  # i32 [count * positions], by that number
        self._buffers: list[Tensor] = []  # [layers, count, positions, columns]
        self._by_ring: dict[int, tuple[Tensor, Tensor]] = {}  # by address: indices and a buffer
        for rings, (positions, columns) in kv_cache.snapshot_rings():
            zeros = torch.zeros(count * positions, dtype=torch.int32, device=device)
            indices = self._indices.setdefault(positions, zeros)
            self._buffers.append(rings.new_empty(len(rings), count, positions, columns))
            for ring, buffer in zip(rings, self._buffers[-1], strict=True):
                self._by_ring[ring.data_ptr()] = indices, buffer.flatten(0, 1)

    def aim(self, stops: Sequence[int]) -> None:
        """Have the next step gather the tokens before each of these indices of its own."""
        padded = np.array([*stops, *[0] * (self.count - len(stops))], np.int32)
        for positions, indices in self._indices.items():
            wanted = padded[:, None] + np.arange(-positions, 0, dtype=np.int32)
            send(wanted.clip(min=0).ravel(), indices)

    def watch(self, recents: Sequence[Recent]) -> None:
        """Gather from one layer's fresh values."""
        for recent in recents:
            if target := self._by_ring.get(recent.ring.data_ptr()):
                indices, buffer = target
                torch.index_select(recent.fresh[:, : buffer.shape[1]], 0, indices, out=buffer)

    def gathered(self, index: int) -> list[Tensor]:
        """One stop's tokens, as [layers, positions, columns] for each of the snapshot's parts."""
        return [buffer[:, index] for buffer in self._buffers]
