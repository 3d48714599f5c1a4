"""A tensor as the rest of finback sees it, and the one way to read its bytes.

A tensor is *in place* if a file holds it just as its `Format` says, so that it can be mapped or
pinned. Any other is *assembled* from its sources as it is read.
"""

import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from io import FileIO
from pathlib import Path
from typing import NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from finback.core.errors import ModelFileError
from finback.weights.formats import Format

Bytes = NDArray[np.uint8]

MAPPED_ALIGNMENT = 8  # the least that GGUF allows; safetensors promises none
_CONVERTED_BYTES = 1 << 20  # converted at a time, so that the work stays in the CPU's cache


class Extent(NamedTuple):
    """A run of a file's bytes."""

    path: Path
    offset: int
    size: int

    def part(self, start: int, size: int) -> "Extent":
        return Extent(self.path, self.offset + start, size)

    def units(self, units: range, unit_bytes: int) -> "Extent":
        return self.part(units.start * unit_bytes, len(units) * unit_bytes)


class Conversion(Protocol):
    """A source that computes a tensor's bytes from stored ones, in independent units."""

    @property
    def unit_bytes(self) -> int: ...

    def inputs(self, units: range) -> list[Extent]:
        """Return the runs in files that `units` are computed from."""

    def convert(self, units: range, inputs: list[Bytes], out: Bytes) -> None:
        """Fill `out`, which is [units, unit_bytes]."""


Source = Extent | Conversion


@dataclass(frozen=True)
class TensorInfo:
    """A tensor's name, format and shape, and where its bytes come from. It holds no data."""

    name: str
    format: Format
    shape: tuple[int, ...]  # row-major: [out, in], or [experts, out, in]
    sources: tuple[Source, ...] = field(repr=False)  # one, or one for each expert

    @cached_property
    def nbytes(self) -> int:
        return self.format.nbytes(self.shape)

    @cached_property
    def extent(self) -> Extent | None:
        """Where the tensor lies, if it is in place."""
        match self.sources:
            case [Extent() as only] if only.offset % MAPPED_ALIGNMENT == 0:
                return only
        return None

    @property
    def in_place(self) -> bool:
        return self.extent is not None

    @property
    def offset(self) -> int:
        """The tensor's offset in the file at `path`. Only a tensor that is in place has one."""
        if self.extent is None:
            raise ValueError(f"{self.name} is assembled, so it has no offset")
        return self.extent.offset

    @property
    def path(self) -> Path:
        """The file that holds the tensor, or its first source."""
        first = self.sources[0]
        return (first if isinstance(first, Extent) else first.inputs(range(1))[0]).path

    def stored(self, start: int, size: int) -> Iterator[Extent]:
        """The runs in files that a range of the tensor's bytes is made from."""
        for source, first, count in self.source_ranges(start, size):
            if isinstance(source, Extent):
                yield source.part(first, count)
            else:
                yield from source.inputs(covering_units(source, first, count))

    def source_ranges(self, start: int, size: int) -> Iterator[tuple[Source, int, int]]:
        """Yield (source, start in that source, size) for a range of the tensor's bytes."""
        if not 0 <= start <= start + size <= self.nbytes:
            raise ValueError(f"{self.name} has no {size} bytes from {start} on")
        each = self.nbytes // len(self.sources)
        while size:
            index, first = divmod(start, each)
            count = min(size, each - first)
            yield self.sources[index], first, count
            start, size = start + count, size - count


class TensorReader:
    """Reads tensors' bytes from their files, and converts those that are not in place.

    It keeps each file open once it has been used. Any number of threads may read at once.
    """

    def __init__(self) -> None:
        self._files: dict[Path, FileIO] = {}
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()

    def hold(self, tensors: Iterable[TensorInfo]) -> None:
        """Open the files of `tensors` at once, so that replacing a file later changes nothing."""
        for path in {run.path for each in tensors for run in each.stored(0, each.nbytes)}:
            self.descriptor(path)

    def read(self, tensor: TensorInfo, start: int = 0, size: int | None = None) -> Bytes:
        out = np.empty(tensor.nbytes - start if size is None else size, np.uint8)
        self.read_into(out, tensor, start)
        return out

    def read_into(self, out: Bytes, tensor: TensorInfo, start: int = 0) -> None:
        """Fill a flat, contiguous array with the tensor's bytes from `start` on."""
        for source, first, count in tensor.source_ranges(start, len(out)):
            if isinstance(source, Extent):
                self._fill(out[:count], source.part(first, count))
            else:
                self._convert(out[:count], source, first)
            out = out[count:]

    def sample(self, tensor: TensorInfo, ranges: Iterable[tuple[int, int]]) -> bytes:
        """Return the stored bytes behind some small (start, size) ranges, unconverted."""
        runs = [run for start, size in ranges for run in tensor.stored(start, size)]
        try:
            if hasattr(os, "posix_fadvise"):  # a disk then fetches them together, not one by one
                for path, offset, size in runs:
                    os.posix_fadvise(self.descriptor(path), offset, size, os.POSIX_FADV_WILLNEED)
            return b"".join(os.pread(self.descriptor(r.path), r.size, r.offset) for r in runs)
        except OSError as error:
            raise _unreadable(tensor.path, error) from None

    def evict(self, tensor: TensorInfo) -> None:
        """Drop a tensor's stored bytes from the page cache, unless they are mapped or pinned."""
        for path, offset, size in tensor.stored(0, tensor.nbytes):
            _evict(self.descriptor(path), offset, size)

    def _convert(self, out: Bytes, conversion: Conversion, start: int) -> None:
        unit = conversion.unit_bytes
        most = max(_CONVERTED_BYTES // unit, 1) * unit
        while len(out):
            skipped = start % unit
            count = min(len(out), most - skipped)
            units = covering_units(conversion, start, count)
            inputs = [
                self._fill(np.empty(run.size, np.uint8), run) for run in conversion.inputs(units)
            ]
            if count == len(units) * unit:
                conversion.convert(units, inputs, out[:count].reshape(-1, unit))
            else:
                whole = np.empty((len(units), unit), np.uint8)
                conversion.convert(units, inputs, whole)
                out[:count] = whole.ravel()[skipped:][:count]
            out, start = out[count:], start + count

    def _fill(self, out: Bytes, run: Extent) -> Bytes:
        rest, offset = out.data, run.offset
        try:
            while rest:
                if not (count := os.preadv(self.descriptor(run.path), [rest], offset)):
                    raise cut_short(run.path)
                rest, offset = rest[count:], offset + count
        except OSError as error:
            raise _unreadable(run.path, error) from None
        return out

    def descriptor(self, path: Path) -> int:
        """A file's descriptor, which stays open until `close`."""
        with self._lock:
            if path not in self._files:
                try:
                    self._files[path] = FileIO(path)
                except OSError as error:
                    raise _unreadable(path, error) from None
            return self._files[path].fileno()


def evict_files(paths: Iterable[Path]) -> None:
    """Drop whole files from the page cache, apart from what is mapped or pinned."""
    for path in paths:
        with suppress(OSError), FileIO(path) as file:  # reading it names any fault
            _evict(file.fileno(), 0, 0)  # a size of 0 reaches to the end


def _evict(descriptor: int, offset: int, size: int) -> None:
    if hasattr(os, "posix_fadvise"):
        with suppress(OSError):  # it is only advice
            os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_DONTNEED)


def cut_short(path: Path) -> ModelFileError:
    return ModelFileError(f"Cannot load {path}: the file was cut short while loading.")


def _unreadable(path: Path, error: OSError) -> ModelFileError:
    return ModelFileError(f"Cannot load {path}: {error.strerror}.")


def covering_units(conversion: Conversion, start: int, size: int) -> range:
    """The units of a conversion that a range of its bytes lies in."""
    unit = conversion.unit_bytes
    return range(start // unit, -(-(start + size) // unit))
