"""How operands reach a kernel: a parameter's annotation says how it travels as 64-bit words.

The `...View` classes are what a kernel sees of the operands in `ops.operands`.
"""

import struct
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from torch import Tensor

from finback.ops.cpu.values import Index, Kind, Pointer, Value, f32, i32, i64, u8, u16
from finback.ops.cpu.writer import Writer
from finback.ops.kv_format import KVBytes
from finback.ops.operands import PADDING_END, PagedKV, Recent, Step


@dataclass(frozen=True)
class Passing:
    """The calling convention of one operand: `send` runs at launch, and `receive` when tracing."""

    words: int
    send: Callable[[Any], Sequence[int]]
    receive: Callable[..., Any]  # takes the writer and the words


@dataclass(frozen=True)
class Place:
    """Where one token of a step stands: its position, its sequence's slot and its span, as i64."""

    token: Value  # its index in the step
    position: Value
    slot: Value
    start: Value
    end: Value
    pages: Pointer  # i32: its sequence's page table

    @property
    def is_real(self) -> Value:
        """Whether the token is more than padding."""
        return self.end.differs(PADDING_END)


@dataclass(frozen=True)
class StepView:
    """A `Step` inside a kernel. `pages` is the stride of the page table."""

    places: Pointer
    page_table: Pointer
    pages: Value

    def place(self, token: Value) -> Place:
        position, slot, start, end = (self.places[4 * token + field].to(i64) for field in range(4))
        return Place(token, position, slot, start, end, self.page_table + slot * self.pages)


@dataclass(frozen=True)
class RowsView:
    """A 2-D tensor inside a kernel. Indexing it gives a pointer to a row."""

    first: Pointer
    stride: Value

    def __getitem__(self, row: Index) -> Pointer:
        return self.first + self.stride * row


@dataclass(frozen=True)
class RecentView:
    """A `Recent` inside a kernel: this step's values, and each slot's ring of earlier ones."""

    fresh: RowsView
    ring: RowsView
    size: Value

    def kept(self, place: Place, position: Value) -> Pointer:
        """The address of a position in its sequence's ring."""
        return self.ring[place.slot * self.size + position % self.size]

    def recall(self, place: Place, position: Value) -> Pointer:
        """The address of a position's values: in this step if its span has it, else in a ring."""
        fresh = self.fresh[place.token + position - place.position]
        return fresh.unless(position < place.start, self.kept(place, position))


@dataclass(frozen=True)
class PagedView:
    """A `PagedKV` inside a kernel: one layer's pages of compressed KV entries or indexer keys."""

    values: Pointer
    exponents: Pointer
    page_entries: Value
    ratio: Value

    def visible(self, place: Place) -> Value:
        """How many entries a token may attend to, including one that it completes."""
        return place.is_real.where((place.position + 1) // self.ratio, 0)

    def locate(self, place: Place, number: Value, size: KVBytes) -> tuple[Pointer, Pointer]:
        """The addresses of the values and the exponents of a sequence's `number`th entry."""
        page = place.pages[number.to(i32) // self.page_entries.to(i32)]
        entry = page * self.page_entries + number.to(i32) % self.page_entries.to(i32)
        return self.values + entry * size.values, self.exponents + entry * size.exponents


def _address(tensor: Tensor | None, dtype: torch.dtype) -> int:
    if tensor is None:
        return 0
    if tensor.dtype is not dtype or not tensor.is_cpu or not tensor.is_contiguous():
        raise ValueError(f"a kernel needs contiguous {dtype} on the CPU, not {_describe(tensor)}")
    return tensor.data_ptr()


def _strided(tensor: Tensor, dtype: torch.dtype) -> tuple[int, int]:
    stride, inner = tensor.stride()
    if tensor.dtype is not dtype or not tensor.is_cpu or inner != 1:
        raise ValueError(f"a kernel needs rows of {dtype} on the CPU, not {_describe(tensor)}")
    return tensor.data_ptr(), stride


def _describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} on {tensor.device} with strides {tensor.stride()}"


def _flat(dtype: torch.dtype, kind: Kind) -> Passing:
    return Passing(1, lambda x: (_address(x, dtype),), lambda k, first: k.pointer(first, kind))


def _rows(dtype: torch.dtype, kind: Kind) -> Passing:
    def receive(k: Writer, first: Value, stride: Value) -> RowsView:
        return RowsView(k.pointer(first, kind), stride)

    return Passing(2, lambda x: _strided(x, dtype), receive)


def _recent(dtype: torch.dtype, kind: Kind) -> Passing:
    def send(recent: Recent) -> Sequence[int]:
        _, size, width = recent.ring.shape
        return *_strided(recent.fresh, dtype), _address(recent.ring, dtype), width, size

    def receive(k: Writer, *words: Value) -> RecentView:
        fresh, ring = (RowsView(k.pointer(words[at], kind), words[at + 1]) for at in (0, 2))
        return RecentView(fresh, ring, words[4])

    return Passing(5, send, receive)


def _send_paged(paged: PagedKV | None) -> Sequence[int]:
    if paged is None:
        return 0, 0, 1, 2**40  # no group ever completes
    values, exponents = (_address(part, torch.uint8) for part in (paged.values, paged.exponents))
    return values, exponents, paged.values.shape[1], paged.ratio


def _receive_paged(k: Writer, values: Value, exponents: Value, *sizes: Value) -> PagedView:
    return PagedView(k.pointer(values, u8), k.pointer(exponents, u8), *sizes)


def _send_step(step: Step) -> Sequence[int]:
    return _address(step.places, torch.int32), *_strided(step.page_table, torch.int32)


def _receive_step(k: Writer, places: Value, page_table: Value, pages: Value) -> StepView:
    return StepView(k.pointer(places, i32), k.pointer(page_table, i32), pages)


def _send_array(words: "array[int] | Tensor") -> Sequence[int]:
    return (_address(words, torch.int32),) if isinstance(words, Tensor) else words.buffer_info()[:1]


def _send_number(number: float) -> Sequence[int]:
    return struct.unpack("i", struct.pack("f", number))


Count = Annotated[Value, Passing(1, lambda count: (count,), lambda k, word: word)]
Number = Annotated[Value, Passing(1, _send_number, lambda k, word: word.to(i32).view(f32))]
Words = Annotated[Pointer, Passing(1, _send_array, lambda k, first: k.pointer(first, i32))]
Floats = Annotated[Pointer, _flat(torch.float32, f32)]
Halves = Annotated[Pointer, _flat(torch.float16, u16)]
Integers = Annotated[Pointer, _flat(torch.int32, i32)]
Longs = Annotated[Pointer, _flat(torch.int64, i64)]
FloatRows = Annotated[RowsView, _rows(torch.float32, f32)]
ByteRows = Annotated[RowsView, _rows(torch.uint8, u8)]
RecentFloats = Annotated[RecentView, _recent(torch.float32, f32)]
RecentHalves = Annotated[RecentView, _recent(torch.float16, u16)]
Paged = Annotated[PagedView, Passing(4, _send_paged, _receive_paged)]
Places = Annotated[StepView, Passing(3, _send_step, _receive_step)]
