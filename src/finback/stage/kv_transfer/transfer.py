"""Saves and restores sequences' KV cache around a stage's steps, a piece at a time."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from finback.core.batch import PAGE_TOKENS, Batch, Span
from finback.core.saved_kv import Bytes, SavedKV
from finback.model.kv_cache import KVCache
from finback.model.kv_layout import SPARE_POSITIONS
from finback.ops.operands import Recent
from finback.stage.interface import PendingSaves
from finback.stage.kv_transfer.footprint import STAGING_PIECES
from finback.stage.kv_transfer.layout import SavedLayout
from finback.stage.kv_transfer.pinned_staging import PinnedStaging
from finback.stage.kv_transfer.snapshot_gather import SnapshotGather
from finback.stage.lane import Lane
from finback.stage.runner.inputs import on_device


class KVTransfer:
    """Moves pieces between one stage's KV cache and host memory.

    Its methods expect the lane to be current, and spans that `layout` has checked.
    """

    def __init__(self, kv_cache: KVCache, layout: SavedLayout, lane: Lane) -> None:
        self.kv_cache = kv_cache
        self.layout = layout
        self.staging = PinnedStaging(STAGING_PIECES * layout.piece_bytes, lane)
        self._device = lane.device

    def restore(self, span: Span) -> None:
        """Queue the writing of a span's restored pages and snapshot, if it has any."""
        layout, restore = self.layout, span.restore
        if restore is None:
            return
        for parts in layout.regroup(restore.contents):
            pages = [page for part in parts for page in part.pages]
            shape = (len(pages), layout.pages.total)
            piece = self.staging.to_device(shape, partial(layout.pack_pages, parts))
            self.kv_cache.write_pages(self._page_indices(pages), piece)
        if restore.snapshot is not None and layout.snapshot.total:
            load = partial(layout.snapshot.pack, restore.snapshot)
            piece = self.staging.to_device((layout.snapshot.total,), load)
            self.kv_cache.write_snapshot(span.slot, span.start, piece)

    def pages(self, pages: Sequence[int]) -> Tensor:
        """Some pages of the pool, as a piece on the device."""
        piece = self._empty(len(pages), self.layout.pages.total)
        self.kv_cache.read_pages(self._page_indices(pages), piece)
        return piece

    def snapshot(self, slot: int, position: int) -> Tensor:
        """What a slot's rings hold for the positions before `position`, as a piece."""
        piece = self._empty(self.layout.snapshot.total)
        self.kv_cache.read_snapshot(slot, position, piece)
        return piece

    def close(self) -> None:
        self.staging.thread.shutdown()

    def _empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.uint8, device=self._device)

    def _page_indices(self, pages: Sequence[int]) -> Tensor:
        return on_device(np.array(pages, np.int64), self._device)


@dataclass(frozen=True)
class _InnerSnapshot:
    """A snapshot too far from its span's end to be read from the rings after the step."""

    piece: Tensor  # starts as what the rings hold before the step
    stop: int  # the index in the step of the token at its position
    num_tokens: int  # of its span, before that


class StepSaves:
    """The saves of one step. This is made before the step is launched, and finished after.

    The step's own tokens reach its inner snapshots through `watcher` if it is launched directly,
    and through `take_gathered` if it replays a CUDA graph.
    """

    def __init__(self, transfer: KVTransfer, batch: Batch) -> None:
        self._kv_transfer = transfer
        self._batch = batch
        self._inner: dict[tuple[int, int], _InnerSnapshot] = {}  # by slot and position
        # By the address of a layer's ring: where in a snapshot some of the step's tokens go.
        self._wanted: dict[int, list[tuple[Tensor, slice]]] = {}
        submit, blank = transfer.staging.thread.submit, transfer.layout.blank
        self._saved = [[submit(blank, stretch) for stretch in span.saves] for span in batch]
        first_token = 0
        for span in batch:
            for end in {end for _, end in span.saves if span.end - end > SPARE_POSITIONS}:
                piece, before = transfer.snapshot(span.slot, end), end - span.start
                self._inner[span.slot, end] = _InnerSnapshot(piece, first_token + before, before)
            first_token += len(span.tokens)

    @property
    def stops(self) -> list[int]:
        """For each inner snapshot, the index in the step of the token at its position."""
        return [snapshot.stop for snapshot in self._inner.values()]

    def watcher(self) -> Callable[[Sequence[Recent]], None]:
        """A `Step.watch` that copies each layer's fresh values into the inner snapshots."""
        for snapshot in self._inner.values():
            for rings, targets in self._own_tokens(snapshot):
                tokens = slice(snapshot.stop - targets.shape[1], snapshot.stop)
                for ring, target in zip(rings, targets, strict=True):
                    self._wanted.setdefault(ring.data_ptr(), []).append((target, tokens))
        return self._watch

    def take_gathered(self, gather: SnapshotGather) -> None:
        """Complete the inner snapshots from a step that gathered at `stops`."""
        for index, snapshot in enumerate(self._inner.values()):
            parts = zip(self._own_tokens(snapshot), gather.gathered(index), strict=True)
            for (_, targets), gathered in parts:
                targets.copy_(gathered[:, -targets.shape[1] :])

    def finish(self) -> PendingSaves:
        """Queue the copies to the host, behind the step."""
        assert not self._wanted, "a layer did not show its fresh values"
        arrivals = [
            arrival
            for span, answers in zip(self._batch, self._saved, strict=True)
            for stretch, answer in zip(span.saves, answers, strict=True)
            for arrival in self._send(span, *stretch, answer)
        ]
        return partial(_collect, arrivals, self._saved)

    def _own_tokens(self, snapshot: _InnerSnapshot) -> Iterator[tuple[Tensor, Tensor]]:
        """Each tensor of rings, with the end of its part of a snapshot that this step computes."""
        for rings, part in self._kv_transfer.kv_cache.snapshot_parts(snapshot.piece):
            yield rings, part[:, -min(part.shape[1], snapshot.num_tokens) :]

    def _watch(self, recents: Sequence[Recent]) -> None:
        for recent in recents:
            for target, tokens in self._wanted.pop(recent.ring.data_ptr(), ()):
                target.copy_(recent.fresh[tokens, : target.shape[1]])

    def _send(self, span: Span, start: int, end: int, saved: Future[SavedKV]) -> list[Future[None]]:
        transfer, layout = self._kv_transfer, self._kv_transfer.layout

        def unload_pages(part: slice, piece: Bytes) -> None:
            layout.pages.unpack(piece, layout.pages.rows(saved.result().pages, part))

        def unload_snapshot(piece: Bytes) -> None:
            layout.snapshot.unpack(piece, saved.result().snapshot)

        pages = span.pages[start // PAGE_TOKENS : end // PAGE_TOKENS]
        arrivals = [
            transfer.staging.to_host(transfer.pages(pages[part]), partial(unload_pages, part))
            for part in layout.page_pieces(len(pages))
        ]
        inner = self._inner.get((span.slot, end))
        snapshot = inner.piece if inner else transfer.snapshot(span.slot, end)
        return [*arrivals, transfer.staging.to_host(snapshot, unload_snapshot)]


def _collect(
    arrivals: list[Future[None]], saved: list[list[Future[SavedKV]]]
) -> list[tuple[SavedKV, ...]]:
    for arrival in arrivals:
        arrival.result()
    return [tuple(answer.result() for answer in answers) for answers in saved]
