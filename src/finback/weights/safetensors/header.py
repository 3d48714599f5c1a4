"""The safetensors container's header, and the JSON files beside it. Knows nothing of any model."""

import functools
import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from finback.core.errors import ModelFileError
from finback.weights.faults import (
    check_extents,
    check_is_download,
    check_is_file,
    damaged_header,
    naming,
    truncated_header,
)
from finback.weights.tensors import Extent

MAX_HEADER_BYTES = 16 << 20  # all of Flash in one file would take 9 MiB
MAX_JSON_BYTES = 32 << 20
MAX_RANK = 8

_ITEM_BYTES: Mapping[str, int] = {
    **dict.fromkeys(("I8", "U8", "F8_E4M3", "F8_E8M0"), 1),
    **dict.fromkeys(("F16", "BF16"), 2),
    **dict.fromkeys(("F32", "I32"), 4),
    "I64": 8,
}


@dataclass(slots=True)  # not frozen, since that is slow to make 70,000 times
class Declaration:
    """One tensor as a safetensors header lists it."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    extent: Extent


def read_declarations(path: Path) -> list[Declaration]:
    """Every tensor of a file, checked to lie whole inside it."""
    with naming(path):
        check_is_file(path, "Download it again")
        with path.open("rb") as file:
            file_bytes, start = os.fstat(file.fileno()).st_size, file.read(512)
            size = _header_bytes(start, file_bytes)
            file.seek(8)
            table = _parse(file.read(size))
        table.pop("__metadata__", None)
        declarations = [
            _declaration(name, fields, path, 8 + size) for name, fields in table.items()
        ]
        check_extents([(each.extent, each.name) for each in declarations], file_bytes)
        return declarations


def read_json(path: Path, remedy: str) -> dict[str, Any]:
    with naming(path):
        check_is_file(path, remedy)
        with path.open("rb") as file:
            data = file.read(MAX_JSON_BYTES + 1)
        if len(data) > MAX_JSON_BYTES:
            raise ModelFileError(f"it is larger than {MAX_JSON_BYTES >> 20} MiB")
        try:
            return _parse(data)
        except ModelFileError:
            check_is_download(data[:512])
            raise


def _header_bytes(start: bytes, file_bytes: int) -> int:
    if start[8:9] != b"{":
        check_is_download(start)
        if len(start) > 8:
            raise ModelFileError(f"this is not a safetensors file: it begins with {start[:9]!r}")
    if (size := int.from_bytes(start[:8], "little")) > MAX_HEADER_BYTES:
        raise damaged_header(f"it claims to take {size:,} bytes")
    if 8 + size > file_bytes:
        raise truncated_header(file_bytes)
    return size


def _parse(data: bytes) -> dict[str, Any]:
    try:
        document = json.loads(data)  # which allows a byte-order mark
    except (ValueError, RecursionError) as error:
        raise ModelFileError(f"its JSON is damaged: {error!s:.120}") from None
    if not isinstance(document, dict):
        raise ModelFileError("its JSON is not an object")
    return document


def _declaration(name: str, fields: Any, path: Path, data_start: int) -> Declaration:
    try:
        dtype, (start, end) = fields["dtype"], fields["data_offsets"]
        shape, size = _measure(dtype, *fields["shape"])
        sound = type(start) is type(end) is int and 0 <= start <= end < 1 << 63
    except (KeyError, TypeError, ValueError):
        sound = False
    if not sound:
        raise damaged_header(f"tensor {name!r:.80} is described as {fields!r:.80}")
    if size is not None and size != end - start:
        raise damaged_header(
            f"tensor {name!r:.80} has {end - start:,} bytes for {dtype} of the shape {list(shape)}"
        )
    return Declaration(name, dtype, shape, Extent(path, data_start + start, end - start))


@functools.lru_cache(maxsize=256, typed=True)  # 70,000 tensors have a few dozen shapes
def _measure(dtype: Any, *shape: Any) -> tuple[tuple[int, ...], int | None]:
    """Check a tensor's type and shape, and return the shape and the size in bytes.

    The size is None for an unknown type, which is refused only if the model needs the tensor.
    """
    counts = len(shape) <= MAX_RANK and all(type(n) is int and 0 <= n < 1 << 63 for n in shape)
    if not counts or type(dtype) is not str:
        raise ValueError
    return shape, math.prod(shape) * _ITEM_BYTES[dtype] if dtype in _ITEM_BYTES else None
