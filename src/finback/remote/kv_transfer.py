"""Saved KV cache as frames of one piece each, and back. What arrives is checked."""

from collections.abc import Iterable, Iterator

import numpy as np

from finback.core.batch import Batch, Span
from finback.core.config import Config
from finback.core.errors import LinkError
from finback.core.saved_kv import ByLayer, SavedKV
from finback.remote.link import Payload
from finback.remote.messages import Assignment, RestorePiece, SavedPiece
from finback.stage.kv_transfer.layout import Columns, SavedLayout

Place = tuple[Columns, ByLayer]  # a piece's layout, and its part of each layer's array


class KVCodec:
    """Packs and unpacks one worker's saves and restores."""

    def __init__(self, config: Config, assignment: Assignment) -> None:
        layer_range, blocks = assignment.layer_range, assignment.drafter_blocks
        config = config.with_window_layers(blocks)  # a drafter's blocks have only a window
        layers = range(layer_range.start, layer_range.stop + blocks)
        self.layout = SavedLayout(config, layers, roundings=assignment.roundings)
        self._capacity = assignment.capacity

    def pack_restores(
        self, batch: Batch, *, background: bool = False
    ) -> Iterator[tuple[RestorePiece, Payload]]:
        """Yield a batch's restores as frames. A bad span stops here, and not on the worker."""
        layout = self.layout
        for span in batch:
            layout.check(span, self._capacity.pages)
        for span in batch:
            for pages, piece in layout.pack_restore(span.restore) if span.restore else ():
                message = RestorePiece(
                    slot=span.slot, position=span.start, pages=pages, background=background
                )
                yield message, piece

    def unpack_restore(self, message: RestorePiece, payload: Payload) -> Span:
        """Turn one piece of a restore into a span of no tokens."""
        piece = _shaped(payload, *self.layout.piece_shape(message.pages))
        restore = self.layout.unpack_restore(message.pages, piece)
        span = Span(slot=message.slot, start=message.position, tokens=(), pages=(), restore=restore)
        self.check(span)
        return span

    def check(self, span: Span) -> None:
        """Raise `LinkError` if a received span's slot, saves or restore are out of bounds."""
        try:
            self.layout.check(span, self._capacity.pages)
        except ValueError as error:
            raise LinkError(str(error)) from None
        if not 0 <= span.slot < self._capacity.slots:
            raise LinkError(f"it sent a span outside the model's bounds, for slot {span.slot}")

    def pack_saved(
        self, saved: Iterable[tuple[SavedKV, ...]], *, background: bool = False
    ) -> Iterator[tuple[SavedPiece, Payload]]:
        return (
            (SavedPiece(background=background), _packed(*place)) for place in self.places(saved)
        )

    def places(self, saved: Iterable[tuple[SavedKV, ...]]) -> Iterator[Place]:
        """Yield where each piece of a step's saves belongs, in the order in which they cross."""
        layout = self.layout
        for each in (each for of_span in saved for each in of_span):
            count = len(next(iter(each.pages.values())))
            for rows in layout.page_pieces(count):
                yield layout.pages, layout.pages.rows(each.pages, rows)
            yield layout.snapshot, each.snapshot


class SaveReceiver:
    """Puts together what a worker saved in one step."""

    def __init__(self, codec: KVCodec, batch: Batch) -> None:
        self._saved = [tuple(map(codec.layout.blank, span.saves)) for span in batch]
        self._places = codec.places(self._saved)

    def take(self, payload: Payload) -> None:
        if (place := next(self._places, None)) is None:
            raise LinkError("it sent saved KV cache that was not asked for")
        columns, layers = place
        columns.unpack(_shaped(payload, *_shape(columns, layers)), layers)

    def finish(self) -> None:
        if next(self._places, None) is not None:
            raise LinkError("it did not send all of the KV cache that it was to save")

    def saved(self) -> list[tuple[SavedKV, ...]]:
        """The saves of each span, which are complete once the step has a result."""
        return self._saved


def _shape(columns: Columns, layers: ByLayer) -> tuple[int, ...]:
    return (*layers[next(iter(columns.widths))].shape[:-1], columns.total)


def _packed(columns: Columns, layers: ByLayer) -> Payload:
    piece = np.empty(_shape(columns, layers), np.uint8)
    columns.pack(layers, piece)
    return piece.ravel()


def _shaped(payload: Payload, *shape: int) -> Payload:
    if len(payload) != np.prod(shape):
        raise LinkError(f"it sent {len(payload):,} bytes for saved KV cache of shape {list(shape)}")
    return payload.reshape(shape)
