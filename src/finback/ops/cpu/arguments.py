"""How operands reach a kernel. A parameter's annotation says how it travels as 64-bit words."""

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
from finback.ops.operands import PagedKV, Recent, Step


@dataclass(frozen=True)
class Passing:
    words: int
    send: Callable[[Any], Sequence[int]]
    receive: Callable[..., Any]  # takes the writer and the words


@dataclass(frozen=True)
class Place:
    """Where a row of a step stands. All are i64."""

    row: Value
    position: Value
    slot: Value
    start: Value
    end: Value
    pages: Pointer


@dataclass(frozen=True)
class StepView:
    places: Pointer
    page_table: Pointer
    pages: Value

    def place(self, row: Value) -> Place:
        position, slot, start, end = (self.places[4 * row + field].to(i64) for field in range(4))
        return Place(row, position, slot, start, end, self.page_table + slot * self.pages)


@dataclass(frozen=True)
class RowsView:
    first: Pointer
    stride: Value

    def __getitem__(self, row: Index) -> Pointer:
        return self.first + self.stride * row


@dataclass(frozen=True)
class RecentView:
    fresh: RowsView
    ring: RowsView
    size: Value

    def kept(self, place: Place, position: Value) -> Pointer:
        return self.ring[place.slot * self.size + position % self.size]

    def recall(self, place: Place, position: Value) -> Pointer:
        fresh = self.fresh[place.row + position - place.position]
        return fresh.unless(position < place.start, self.kept(place, position))


@dataclass(frozen=True)
class PagedView:
    values: Pointer
    exponents: Pointer
    page_rows: Value
    ratio: Value

    def visible(self, place: Place) -> Value:
        return (place.position + 1) // self.ratio

    def locate(self, place: Place, number: Value, size: KVBytes) -> tuple[Pointer, Pointer]:
        """The values and the exponents of a sequence's row."""
        page = place.pages[number.to(i32) // self.page_rows.to(i32)]
        row = page * self.page_rows + number.to(i32) % self.page_rows.to(i32)
        return self.values + row * size.values, self.exponents + row * size.exponents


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


def _send_array(words: "array[int]") -> Sequence[int]:
    return words.buffer_info()[:1]


def _send_number(number: float) -> Sequence[int]:
    return struct.unpack("i", struct.pack("f", number))


Count = Annotated[Value, Passing(1, lambda count: (count,), lambda k, word: word)]
Number = Annotated[Value, Passing(1, _send_number, lambda k, word: word.to(i32).view(f32))]
Words = Annotated[Pointer, Passing(1, _send_array, lambda k, first: k.pointer(first, i32))]
Floats = Annotated[Pointer, _flat(torch.float32, f32)]
Halves = Annotated[Pointer, _flat(torch.float16, u16)]
Integers = Annotated[Pointer, _flat(torch.int32, i32)]
FloatRows = Annotated[RowsView, _rows(torch.float32, f32)]
ByteRows = Annotated[RowsView, _rows(torch.uint8, u8)]
RecentFloats = Annotated[RecentView, _recent(torch.float32, f32)]
RecentHalves = Annotated[RecentView, _recent(torch.float16, u16)]
Paged = Annotated[PagedView, Passing(4, _send_paged, _receive_paged)]
Places = Annotated[StepView, Passing(3, _send_step, _receive_step)]
