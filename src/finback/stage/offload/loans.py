"""Lends hot slots to large steps, for their staging and scratch, and takes them back.

A loan makes the experts in those slots cold. The slots come back *vacant*, and later misses fill
them, so nothing is fetched that no token asks for. Two rules keep a slot from having two users:

- A loan grows only as a step begins. No layer then has a plan that it has yet to carry out, even
  if another step has paused.
- It ends only when no step that borrowed is under way, and no tensor views its scratch.

Both changes are queued on the lane, behind the steps that used the slots before.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from finback.stage.offload.arena import Arena
from finback.stage.offload.footprint import CacheLayout


class Loans:
    """The tables of which expert is in which hot slot, with a row for each layer."""

    def __init__(self, layout: CacheLayout, memory: Tensor) -> None:
        device = memory.device
        # Rows start at multiples of 16 bytes, so that one compiled kernel serves all layers.
        width = -(-max(layer.experts for layer in layout.layers) // 4) * 4
        rows = [layout.hot_slots[layer.number] for layer in layout.layers]
        sizes = [[layer.expert_bytes] for layer in layout.layers]
        padded = [row + [-1] * (width - len(row)) for row in rows]
        self._slots = torch.tensor(padded, dtype=torch.int32, device=device)
        self._sizes = torch.tensor(sizes, dtype=torch.int64, device=device)
        self._scratch_area = layout.scratch_area
        self._staging_end = 0  # of the loan, which is the bytes before this and the arena's
        self.borrowers = 0  # the steps that are under way
        self.arena = Arena(memory)
        self.hot_slot = torch.full_like(self._slots, -1)  # as in `Residency`
        self.vacant = torch.full_like(self._slots, -1)

    @property
    def outstanding(self) -> bool:
        return self._staging_end > 0

    @contextmanager
    def lending(self, staging_end: int, scratch_bytes: int) -> Iterator[None]:
        """Lend the buffer's start as staging, and so much of the scratch area, to the block."""
        scratch = self._scratch_area[:scratch_bytes]
        if staging_end > self._staging_end or len(scratch) > len(self.arena.area):
            self._staging_end = max(self._staging_end, staging_end)
            self.arena.area = max(self.arena.area, scratch, key=len)
            for table in (self.hot_slot, self.vacant):
                table.masked_fill_(self._are_lent(table), -1)
        self.borrowers += 1
        try:
            yield
        finally:
            self.borrowers -= 1

    def scratch(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor | None:
        """A tensor in the loan, but only for a step that borrows.

        A loan outlasts its steps, and a CUDA graph that is captured meanwhile would go on writing
        to its addresses once they are hot slots again.
        """
        return self.arena.empty(shape, dtype) if self.borrowers else None

    def take_back(self) -> None:
        """End the loan, if there is one and nothing uses it."""
        if self.outstanding and not self.borrowers and self.arena.idle:
            torch.where(self._are_lent(self._slots), self._slots, self.vacant, out=self.vacant)
            self._staging_end, self.arena.area = 0, range(0)

    def _are_lent(self, slots: Tensor) -> Tensor:
        """Which of each layer's expert slots overlap the loan."""
        start, scratch = slots * self._sizes, self.arena.area
        in_scratch = (start < scratch.stop) & (start + self._sizes > scratch.start)
        return in_scratch | (start < self._staging_end)
