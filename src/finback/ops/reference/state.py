"""Reading and writing rings and pages, one run of a sequence's rows at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from finback.ops.operands import PADDING_END, PagedKV, Recent, Step
from finback.ops.reference.rounding import Codec

RUN_ROWS = 64  # bounds the memory of attention's and the indexer's scores


@dataclass(frozen=True)
class Run:
    """Adjacent rows of a step that belong to one span."""

    rows: slice
    positions: Tensor  # i64 [rows]
    stop: int  # the position after the last row's
    slot: int
    span: range  # the positions of the whole span
    span_row: int  # the row of the span's first token
    pages: Tensor  # i32: the sequence's page table

    def recall(self, recent: Recent, positions: Tensor) -> Tensor:
        """The values at positions of any shape; zeros before the sequence's first."""
        fresh = recent.fresh[(positions - self.span.start).clamp(min=0) + self.span_row]
        earlier = recent.ring[self.slot, positions % recent.ring.shape[1]]
        values = torch.where((positions >= self.span.start)[..., None], fresh, earlier)
        return torch.where((positions >= 0)[..., None], values, 0).float()

    def write(self, paged: PagedKV, numbers: Tensor, x: Tensor, codec: Codec) -> None:
        place = self._locate(paged, numbers)
        paged.values[place], paged.exponents[place] = codec.encode(x)

    def read(self, paged: PagedKV, codec: Codec) -> tuple[Tensor, Tensor]:
        """All rows that the run's last token sees, and bool [rows, n]: which each token sees.

        The token that completes a group already sees its row.
        """
        numbers = torch.arange(self.stop // paged.ratio, device=self.positions.device)
        place = self._locate(paged, numbers)
        visible = numbers < ((self.positions + 1) // paged.ratio)[:, None]
        return codec.decode(paged.values[place], paged.exponents[place]), visible

    def _locate(self, paged: PagedKV, numbers: Tensor) -> tuple[Tensor, Tensor]:
        page_rows = paged.values.shape[1]
        return self.pages[numbers // page_rows].long(), numbers % page_rows


def runs(step: Step) -> Iterator[Run]:
    places, row = step.places.tolist(), 0
    while row < len(places):
        position, slot, start, end = places[row]
        count = 1 if end == PADDING_END else min(RUN_ROWS, end - position)
        rows = slice(row, row + count)
        yield Run(
            rows=rows,
            positions=step.places[rows, 0].long(),
            stop=position + count,
            slot=slot,
            span=range(start, end),
            span_row=row - (position - start),
            pages=step.page_table[slot],
        )
        row += count


def store_window(recents: Sequence[Recent], step: Step) -> None:
    positions, slots, _, ends = step.places.long().unbind(1)
    for recent in recents:
        size = recent.ring.shape[1]
        kept = ends - positions <= size
        recent.ring[slots[kept], positions[kept] % size] = recent.fresh[kept]
