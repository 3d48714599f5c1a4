"""Saves and restores sequences' state around a stage's steps, a piece at a time."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from finback.core.batch import PAGE_TOKENS, Batch, Span, SpanResult
from finback.core.saved_kv import Bytes, SavedKV
from finback.model.forward import HiddenStates
from finback.model.kv_cache import KVCache
from finback.model.kv_layout import SPARE_POSITIONS
from finback.ops.operands import Recent
from finback.stage.interface import StepFuture
from finback.stage.kv_transfer.footprint import STAGING_PIECES
from finback.stage.kv_transfer.layout import SavedLayout
from finback.stage.kv_transfer.pinned_staging import PinnedStaging
from finback.stage.lane import Lane

Savings = Callable[[], list[tuple[SavedKV, ...]]]
"""Waits for what one stage saved in a step, and gives it span by span."""


@dataclass(frozen=True)
class SavingStep:
    """The two are kept apart, so that whoever holds on to one does not keep the other alive."""

    step: StepFuture
    savings: Sequence[Savings]  # complete once the step has a result

    @property
    def hidden(self) -> HiddenStates | None:
        return self.step.hidden

    def result(self) -> list[SpanResult]:
        results = self.step.result()
        by_span = zip(*(stage() for stage in self.savings), strict=True)
        return [
            replace(result, saved=tuple(map(_merged, zip(*stages, strict=True))))
            for result, stages in zip(results, by_span, strict=True)
        ]


def _merged(parts: Sequence[SavedKV]) -> SavedKV:
    return SavedKV(
        {layer: array for part in parts for layer, array in part.pages.items()},
        {layer: array for part in parts for layer, array in part.snapshot.items()},
    )


class KVTransfer:
    """Its methods expect the lane to be current, and spans that `form` has checked."""

    def __init__(self, state: KVCache, form: SavedLayout, lane: Lane) -> None:
        self.state = state
        self.form = form
        self.staging = PinnedStaging(STAGING_PIECES * form.piece_bytes, lane)
        self._device = lane.device

    def restore(self, span: Span) -> None:
        form, restore = self.form, span.restore
        if restore is None:
            return
        for parts in form.regroup(restore.contents):
            pages = [page for part in parts for page in part.pages]
            shape = (len(pages), form.pages.total)
            piece = self.staging.to_device(shape, partial(form.pack_pages, parts))
            self.state.write_pages(self._numbers(pages), piece)
        if restore.snapshot is not None and form.snapshot.total:
            load = partial(form.snapshot.pack, restore.snapshot)
            piece = self.staging.to_device((form.snapshot.total,), load)
            self.state.write_snapshot(span.slot, span.start, piece)

    def pages(self, pages: Sequence[int]) -> Tensor:
        piece = self._empty(len(pages), self.form.pages.total)
        self.state.read_pages(self._numbers(pages), piece)
        return piece

    def snapshot(self, slot: int, position: int) -> Tensor:
        piece = self._empty(self.form.snapshot.total)
        self.state.read_snapshot(slot, position, piece)
        return piece

    def close(self) -> None:
        self.staging.thread.shutdown()

    def _empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.uint8, device=self._device)

    def _numbers(self, pages: Sequence[int]) -> Tensor:
        pinned = self._device.type == "cuda"
        host = torch.tensor(pages, dtype=torch.int64, device="cpu", pin_memory=pinned)
        return host.to(self._device, non_blocking=True)


class StepSaves:
    """Those of one step. Made before it is launched, and finished after.

    A snapshot near its span's end is read from the rings afterwards. One further back never gets
    there, so it starts as what the rings hold before the step, and `watch` adds the step's rows.
    """

    def __init__(self, transfer: KVTransfer, batch: Batch) -> None:
        self._kv_transfer = transfer
        self._batch = batch
        self._early: dict[tuple[int, int], Tensor] = {}  # by slot and position
        # By the address of a layer's ring: where in a snapshot some of the step's rows go.
        self._wanted: dict[int, list[tuple[Tensor, slice]]] = {}
        submit, blank = transfer.staging.thread.submit, transfer.form.blank
        self._saved = [[submit(blank, stretch) for stretch in span.saves] for span in batch]
        row = 0
        for span in batch:
            for end in {end for _, end in span.saves if span.end - end > SPARE_POSITIONS}:
                self._expect(span, end, row)
            row += len(span.tokens)

    @property
    def need_watching(self) -> bool:
        return bool(self._early)

    def watch(self, recents: Sequence[Recent]) -> None:
        for recent in recents:
            for target, rows in self._wanted.pop(recent.ring.data_ptr(), ()):
                target.copy_(recent.fresh[rows, : target.shape[1]])

    def finish(self) -> Savings:
        assert not self._wanted, "a layer did not show its fresh values"
        arrivals = [
            arrival
            for span, answers in zip(self._batch, self._saved, strict=True)
            for stretch, answer in zip(span.saves, answers, strict=True)
            for arrival in self._send(span, *stretch, answer)
        ]
        return partial(_collect, arrivals, self._saved)

    def _expect(self, span: Span, end: int, row: int) -> None:
        piece = self._early[span.slot, end] = self._kv_transfer.snapshot(span.slot, end)
        stop = row + end - span.start
        for rings, targets in self._kv_transfer.state.snapshot_parts(piece):
            count = min(targets.shape[1], end - span.start)
            for ring, target in zip(rings, targets[:, -count:], strict=True):
                wanted = self._wanted.setdefault(ring.data_ptr(), [])
                wanted.append((target, slice(stop - count, stop)))

    def _send(self, span: Span, start: int, end: int, saved: Future[SavedKV]) -> list[Future[None]]:
        transfer, form = self._kv_transfer, self._kv_transfer.form

        def unload_pages(rows: slice, piece: Bytes) -> None:
            form.pages.unpack(piece, form.pages.rows(saved.result().pages, rows))

        def unload_snapshot(piece: Bytes) -> None:
            form.snapshot.unpack(piece, saved.result().snapshot)

        pages = span.pages[start // PAGE_TOKENS : end // PAGE_TOKENS]
        arrivals = [
            transfer.staging.to_host(transfer.pages(pages[rows]), partial(unload_pages, rows))
            for rows in form.page_pieces(len(pages))
        ]
        snapshot = self._early.get((span.slot, end))
        if snapshot is None:
            snapshot = transfer.snapshot(span.slot, end)
        return [*arrivals, transfer.staging.to_host(snapshot, unload_snapshot)]


def _collect(
    arrivals: list[Future[None]], saved: list[list[Future[SavedKV]]]
) -> list[tuple[SavedKV, ...]]:
    for arrival in arrivals:
        arrival.result()
    return [tuple(answer.result() for answer in answers) for answers in saved]
