"""The GGUF container's header, read and written. Knows nothing of any model.

The `gguf` package takes over ten seconds on a vocabulary of 129,280 tokens, so the header is
parsed here, from a single read. No count in a file is trusted before its bytes have been seen.
"""

import os
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from finback.core.errors import ModelFileError
from finback.weights.faults import check_is_download, damaged_header, truncated_header

Scalar = bool | int | float | str
Value = Scalar | tuple[Scalar, ...]
Written = Value | NDArray[np.uint32] | NDArray[np.uint64]  # an array keeps its type in the file

MAGIC = b"GGUF"
DEFAULT_ALIGNMENT = 32
MAX_HEADER_BYTES = 32 << 20  # DeepSeek V4's takes 5 MiB
MAX_DECLARATIONS = 1 << 16  # of keys, or of tensors
MAX_ITEMS = 1 << 20  # of all arrays together, since a byte there may become a 32-byte object
MAX_RANK = 4

# Metadata types by id: two that have a length, and `struct`'s code for each of the others.
_STRING, _ARRAY = 8, 9
_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class TensorDeclaration:
    """One tensor as a GGUF header lists it."""

    name: str
    type_id: int
    shape: tuple[int, ...]  # row-major, the reverse of the order that GGUF stores
    offset: int  # from the start of the data


@dataclass(frozen=True)
class Header:
    """A GGUF file's metadata and table of tensors, and where its data starts."""

    metadata: Mapping[str, Value]
    tensors: tuple[TensorDeclaration, ...]
    alignment: int
    data_start: int
    file_bytes: int


def aligned(size: int, alignment: int = DEFAULT_ALIGNMENT) -> int:
    return -(-size // alignment) * alignment


def read_header(path: Path) -> Header:
    """Parse a file's header. A `ModelFileError` gives the cause; the caller names the file."""
    with path.open("rb") as file:
        file_bytes = os.fstat(file.fileno()).st_size
        data = file.read(min(file_bytes, MAX_HEADER_BYTES))
    if not data.startswith(MAGIC):
        check_is_download(data[:512])
        raise ModelFileError(_describe_foreign(data[:512]))
    return _Parser(data, file_bytes).header()


def _describe_foreign(start: bytes) -> str:
    if start[8:10] == b'{"':
        return "this is a safetensors file. Give it its own name back, which ends in .safetensors"
    return f"this is not a GGUF file: it begins with {start[:8]!r}"


class _Parser:
    """A cursor over the bytes of a GGUF header, which bounds what it reads."""

    def __init__(self, data: bytes, file_bytes: int) -> None:
        self._data = data
        self._file_bytes = file_bytes
        self._position = len(MAGIC)
        self._items_left = MAX_ITEMS

    def header(self) -> Header:
        self._check_version()
        tensor_count, key_count = self._count("tensors"), self._count("keys")
        metadata: dict[str, Value] = {}
        for _ in range(key_count):
            key = self._string()
            if key in metadata:
                raise damaged_header(f"it has the key {key!r:.80} twice")
            metadata[key] = self._value()
        tensors = tuple(self._tensor() for _ in range(tensor_count))
        alignment = metadata.get("general.alignment", DEFAULT_ALIGNMENT)
        if not isinstance(alignment, int) or alignment < 8 or alignment % 8:
            raise damaged_header(f"general.alignment is {alignment!r:.80}, not a multiple of 8")
        data_start = aligned(self._position, alignment)
        return Header(metadata, tensors, alignment, data_start, self._file_bytes)

    def _check_version(self) -> None:
        version = self._unpack("I")[0]
        if version in (2 << 24, 3 << 24):
            raise ModelFileError("this GGUF file is big-endian, and finback reads little-endian")
        if version not in (2, 3):
            raise ModelFileError(f"this is GGUF version {version}, and finback reads 2 and 3")

    def _tensor(self) -> TensorDeclaration:
        name, rank = self._string(), self._unpack("I")[0]
        if not 1 <= rank <= MAX_RANK:
            raise damaged_header(f"tensor {name!r:.80} has {rank} dimensions")
        *dimensions, type_id, offset = self._unpack(f"{rank}QIQ")
        return TensorDeclaration(name, type_id, tuple(reversed(dimensions)), offset)

    def _value(self) -> Value:
        kind = self._unpack("I")[0]
        if kind != _ARRAY:
            return self._items(kind, 1)[0]
        item_kind = self._unpack("I")[0]
        count = self._count("more items in its arrays", self._items_left)
        self._items_left -= count
        return self._items(item_kind, count)

    def _items(self, kind: int, count: int) -> tuple[Scalar, ...]:
        if kind == _STRING:
            return self._strings(count)
        if kind not in _CODES:
            raise damaged_header(
                f"a value before byte {self._position:,} has the invalid type {kind}"
            )
        return self._unpack(f"{count}{_CODES[kind]}")

    def _count(self, what: str, most: int = MAX_DECLARATIONS) -> int:
        count: int = self._unpack("Q")[0]
        if count > most:
            raise damaged_header(f"it claims {count:,} {what}")
        return count

    def _string(self) -> str:
        return self._strings(1)[0]

    def _strings(self, count: int) -> tuple[str, ...]:
        """Read `count` strings in one tight loop, since a vocabulary has a quarter million."""
        data, end, strings = self._data, self._position, []
        for _ in range(count):
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(data, end)[0] if start <= len(data) else start
            if end > len(data):
                raise self._overrun(end)
            try:
                strings.append(data[start:end].decode())
            except UnicodeDecodeError:
                raise damaged_header(f"the string at byte {start:,} is not UTF-8") from None
        self._position = end
        return tuple(strings)

    def _unpack(self, codes: str) -> tuple[Any, ...]:
        layout = struct.Struct("<" + codes)
        return layout.unpack_from(self._data, self._advance(layout.size))

    def _advance(self, size: int) -> int:
        """Step over `size` bytes, and return where they start."""
        start = self._position
        self._position = end = start + size
        if end > len(self._data):
            raise self._overrun(end)
        return start

    def _overrun(self, end: int) -> ModelFileError:
        if end > MAX_HEADER_BYTES:
            return damaged_header(f"it claims to run to byte {end:,}")
        return truncated_header(self._file_bytes)


def alignment_of(metadata: Mapping[str, Written]) -> int:
    """The alignment of the tensors in a file that is to have this metadata."""
    alignment = metadata.get("general.alignment")
    return alignment if isinstance(alignment, int) and alignment > 0 else DEFAULT_ALIGNMENT


def encode_header(metadata: Mapping[str, Written], tensors: Sequence[TensorDeclaration]) -> bytes:
    """Encode a version 3 header, padded up to the data. Python's numbers take 32 bits."""
    parts = [struct.pack("<4sIQQ", MAGIC, 3, len(tensors), len(metadata))]
    for key, value in metadata.items():
        kind, payload = _encode_value(value)
        parts += [_encode_string(key), struct.pack("<I", kind), payload]
    for tensor in tensors:
        rank = len(tensor.shape)
        fields = (rank, *reversed(tensor.shape), tensor.type_id, tensor.offset)
        parts += [_encode_string(tensor.name), struct.pack(f"<I{rank}QIQ", *fields)]
    header = b"".join(parts)
    return header.ljust(aligned(len(header), alignment_of(metadata)), b"\0")


def _encode_string(text: str) -> bytes:
    data = text.encode()
    return _LENGTH.pack(len(data)) + data


def _encode_value(value: Written, *, signed: bool = False) -> tuple[int, bytes]:
    """Return a metadata value's type id and payload.

    As in the published files, only the integers in arrays are signed.
    """
    if isinstance(value, np.ndarray):
        kind, items = {4: 4, 8: 10}[value.itemsize], value.astype(f"<u{value.itemsize}")
        return _ARRAY, struct.pack("<IQ", kind, len(value)) + items.tobytes()
    if isinstance(value, tuple):
        kind, _ = _encode_value(value[0], signed=True)
        payloads = (_encode_value(item, signed=True)[1] for item in value)
        return _ARRAY, struct.pack("<IQ", kind, len(value)) + b"".join(payloads)
    if isinstance(value, str):
        return _STRING, _encode_string(value)
    kind = {bool: 7, int: 5 if signed else 4, float: 6}[type(value)]
    return kind, struct.pack("<" + _CODES[kind], value)
