"""Reads and writes the KV cache's rings and pages, for one run of a sequence's tokens at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from finback.ops.operands import PADDING_END, PagedKV, Recent, Step
from finback.ops.reference.rounding import Codec

MAX_RUN_TOKENS = 64  # bounds the memory of attention's and the indexer's scores


@dataclass(frozen=True)
class Run:
    """Up to `MAX_RUN_TOKENS` adjacent tokens of one span, with access to their KV cache."""

    rows: slice  # of the step's [T, ...] tensors
    positions: Tensor  # i64 [T]
    stop: int  # the position after the last token's
    slot: int
    span: range  # the positions of the whole span
    span_index: int  # the index in the step of the span's first token
    pages: Tensor  # i32: the sequence's page table

    def recall(self, recent: Recent, positions: Tensor) -> Tensor:
        """Reads the values at positions of any shape, from the step or the ring; zeros below 0."""
        fresh = recent.fresh[(positions - self.span.start).clamp(min=0) + self.span_index]
        earlier = recent.ring[self.slot, positions % recent.ring.shape[1]]
        values = torch.where((positions >= self.span.start)[..., None], fresh, earlier)
        return torch.where((positions >= 0)[..., None], values, 0).float()

    def write(self, paged: PagedKV, numbers: Tensor, x: Tensor, codec: Codec) -> None:
        """Encodes x and stores it as the sequence's entries with these `numbers`."""
        place = self._locate(paged, numbers)
        paged.values[place], paged.exponents[place] = codec.encode(x)

    def read(self, paged: PagedKV, codec: Codec) -> tuple[Tensor, Tensor]:
        """Reads the entries that the run sees, f32 [N, width], and each token's mask, bool [T, N].

        The token that completes a group already sees that group's entry. Padding sees none.
        """
        count = 0 if self.span.stop == PADDING_END else self.stop // paged.ratio
        numbers = torch.arange(count, device=self.positions.device)
        place = self._locate(paged, numbers)
        visible = numbers < ((self.positions + 1) // paged.ratio)[:, None]
        return codec.decode(paged.values[place], paged.exponents[place]), visible

    def _locate(self, paged: PagedKV, numbers: Tensor) -> tuple[Tensor, Tensor]:
        page_entries = paged.values.shape[1]
        return self.pages[numbers // page_entries].long(), numbers % page_entries


def runs(step: Step) -> Iterator[Run]:
    """Cuts a step into runs. Each padding token is a run of its own."""
    places, index = step.places.tolist(), 0
    while index < len(places):
        position, slot, start, end = places[index]
        count = 1 if end == PADDING_END else min(MAX_RUN_TOKENS, end - position)
        rows = slice(index, index + count)
        yield Run(
            rows=rows,
            positions=step.places[rows, 0].long(),
            stop=position + count,
            slot=slot,
            span=range(start, end),
            span_index=index - (position - start),
            pages=step.page_table[slot],
        )
        index += count


def store_entries(entries: Tensor, paged: PagedKV, step: Step) -> None:
    """Copies the encoded entry, u8 [T, bytes], of each token that completes a group to its page."""
    positions, slots, _, ends = step.places.long().unbind(1)
    completes = ((positions + 1) % paged.ratio == 0) & (ends != PADDING_END)
    numbers, (_, page_entries, size) = positions[completes] // paged.ratio, paged.values.shape
    pages = step.page_table[slots[completes], numbers // page_entries].long()
    place = pages, numbers % page_entries
    paged.values[place], paged.exponents[place] = entries[completes].tensor_split([size], dim=1)


def store_window(recents: Sequence[Recent], step: Step) -> None:
    """Copies each span's last values into its slot's rings, as many as a ring holds."""
    positions, slots, _, ends = step.places.long().unbind(1)
    for recent in recents:
        size = recent.ring.shape[1]
        kept = ends - positions <= size
        recent.ring[slots[kept], positions[kept] % size] = recent.fresh[kept]
