"""What a leader and a follower tell each other, over the socket pair between their processes.

Tensors do not come this way, but through the exchange.
"""

import threading
from collections.abc import Iterator
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PlainSerializer, PlainValidator, TypeAdapter

from finback.core.batch import Batch, LogitsEdit, Span
from finback.core.placement import Capacity
from finback.core.span_bytes import pack_spans, unpack_spans
from finback.stage.kv_transfer.layout import SavedLayout

HEARTBEAT_SECONDS = 0.5

_Range = Annotated[
    range,
    PlainValidator(lambda value: value if isinstance(value, range) else range(*value)),
    PlainSerializer(lambda value: (value.start, value.stop)),
]


class _Json(BaseModel):
    """The base of every message, which crosses as JSON."""

    model_config = ConfigDict(
        frozen=True, ser_json_bytes="base64", val_json_bytes="base64", ser_json_inf_nan="constants"
    )


class Load(_Json):
    """The leader's first command: all that a follower needs to become a rank of the stage."""

    kind: Literal["load"] = "load"
    rank: int
    layers: _Range
    placement: dict[str, bool | int | str | tuple[str, ...]]  # the other fields of the stage's
    capacity: Capacity
    roundings: bool


class Launch(_Json):
    """Launch a step, as far as its first pause. The payload is its spans."""

    kind: Literal["launch"] = "launch"
    number: int
    background: bool
    # The shapes of the inputs that the leader is about to broadcast.
    hidden: tuple[int, ...] | None
    outcomes: tuple[int, ...] | None


class Resume(_Json):
    """Launch the paused step as far as its next pause."""

    kind: Literal["resume"] = "resume"


class Edit(_Json):
    """The logits edit that a span of a launched step waits for. It overtakes other commands."""

    kind: Literal["edit"] = "edit"
    number: int
    slot: int
    edit: LogitsEdit | None


class RestorePiece(_Json):
    """Write the payload into these pages, or with none into the slot's rings."""

    kind: Literal["restore"] = "restore"
    slot: int
    position: int
    pages: list[int]


class Heartbeat(_Json):
    """A follower's sign of life, with how far it has come."""

    kind: Literal["heartbeat"] = "heartbeat"
    state: Literal["starting", "loading", "ready"]
    reports: int = 0  # of progress in loading


class Failed(_Json):
    """The error that a follower reports, after which it does no more."""

    kind: Literal["failed"] = "failed"
    reason: str
    out_of_memory: bool
    trace: str  # the traceback of an unexpected error, for the leader to log


Command = Load | Launch | Resume | Edit | RestorePiece
Message = Command | Heartbeat | Failed
_ANY_MESSAGE: TypeAdapter[Message] = TypeAdapter(Annotated[Message, Field(discriminator="kind")])


class Channel:
    """One end of the socket pair. Any thread may send, and one receives.

    Once the other process has ended, both raise `OSError` or `EOFError`.
    """

    def __init__(self, descriptor: int) -> None:
        self.connection = Connection(descriptor)
        self._sending = threading.Lock()

    def send(self, message: Message, payload: bytes = b"") -> None:
        # A caller's bias may be any kind of number, such as numpy's.
        text = message.model_dump_json(fallback=float, warnings=False).encode()
        with self._sending:
            self.connection.send_bytes(b"\0".join((text, payload)))

    def receive(self) -> tuple[Message, bytes]:
        text, _, payload = self.connection.recv_bytes().partition(b"\0")
        return _ANY_MESSAGE.validate_json(text), payload

    def close(self) -> None:
        with self._sending:
            self.connection.close()


class SpanCodec:
    """Packs and unpacks spans. Both ends remember each slot's pages, so only new ones cross."""

    def __init__(self) -> None:
        self._pages: dict[int, tuple[int, ...]] = {}

    def pack(self, batch: Batch) -> bytes:
        known = self._pages
        spans = [replace(s, pages=()) if s.pages is known.get(s.slot) else s for s in batch]
        known.update((span.slot, span.pages) for span in batch)
        return pack_spans(spans)

    def unpack(self, payload: bytes) -> Batch:
        known, spans = self._pages, list(unpack_spans(payload))
        known.update((span.slot, span.pages) for span in spans if span.pages)
        return [replace(span, pages=known.get(span.slot, ())) for span in spans]


def pack_restore(span: Span, layout: SavedLayout) -> Iterator[tuple[RestorePiece, bytes]]:
    """The pieces of a span's restore, if it has one."""
    for pages, piece in layout.pack_restore(span.restore) if span.restore else ():
        yield RestorePiece(slot=span.slot, position=span.start, pages=pages), piece.tobytes()


def unpack_restore(piece: RestorePiece, payload: bytes, layout: SavedLayout) -> Span:
    """One piece of a restore, as a span of no tokens."""
    restore = layout.unpack_restore(piece.pages, np.frombuffer(payload, np.uint8))
    return Span(slot=piece.slot, start=piece.position, tokens=(), pages=(), restore=restore)
