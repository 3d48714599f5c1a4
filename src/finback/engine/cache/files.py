"""One segment as a safetensors file, in the format that docs/cache.md describes."""

import json
import os
import stat
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Literal

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save

from finback.core.batch import PAGE_TOKENS
from finback.core.saved_kv import ByLayer
from finback.engine.cache.tree import TOKEN

FORMAT = "finback-prefix-cache"
VERSION = 1
# Upper bounds on a header's fixed part, and on what each layer adds to it besides its key.
_HEADER_BYTES = 1024
_LAYER_HEADER_BYTES = 256
_MAX_HEADER_BYTES = 1 << 20
_DTYPES: Mapping[str, np.dtype[Any]] = {"U8": np.dtype(np.uint8), "I32": TOKEN}

Part = Literal["pages", "snapshot"]
Shapes = Mapping[int, tuple[int, ...]]  # the shape of a part in each layer


class DamagedError(Exception):
    """The file is not what was written."""


class NewerVersionError(Exception):
    """A later release wrote the file."""


@dataclass(frozen=True)
class Header:
    """What a file says about its segment, which is enough to place it in the tree."""

    name: str
    parent: str  # the parent's name, or for a sequence's first segment its `salt_digest`
    start: int
    tokens: bytes
    layer_keys: tuple[str, ...]
    has_snapshot: bool

    def checksum(self) -> int:
        fields = [self.name, self.parent, self.start, self.layer_keys, self.has_snapshot]
        return zlib.crc32(self.tokens, zlib.crc32(json.dumps(fields).encode()))


def is_lost(error: BaseException) -> bool:
    """Whether an error from reading shows that the segment is gone for good.

    Any other, such as a lack of descriptors, memory or permission, says nothing about the file.
    """
    return isinstance(
        error, DamagedError | FileNotFoundError | IsADirectoryError | NotADirectoryError
    )


def max_bytes(header: Header, kv_bytes: int) -> int:
    """An upper bound on the size of a file that holds `kv_bytes` of pages and snapshot."""
    layers = sum(_LAYER_HEADER_BYTES + len(key) for key in header.layer_keys)
    return _HEADER_BYTES + layers + len(header.tokens) + kv_bytes


def encode(header: Header, pages: ByLayer, snapshot: ByLayer | None) -> bytes:
    tensors: dict[str, Any] = {"tokens": np.frombuffer(header.tokens, TOKEN)}
    metadata = {
        "format": FORMAT,
        "version": str(VERSION),
        "name": header.name,
        "parent": header.parent,
        "start": str(header.start),
        "layer_keys": json.dumps(header.layer_keys),
        "header_crc32": str(header.checksum()),
    }
    for part, layers in (("pages", pages), ("snapshot", snapshot)):
        if layers is not None:
            tensors |= {f"{part}.{layer}": array for layer, array in layers.items()}
            metadata[f"{part}_crc32"] = str(_checksum(header.name, layers))
    return save(tensors, metadata)


def read_header(path: Path) -> Header:
    with _opened(path) as file:
        metadata, tokens = file.metadata, file.read("tokens")
        if tokens.dtype != TOKEN or not tokens.size or tokens.size % PAGE_TOKENS:
            raise DamagedError("its tokens are not whole pages")
        header = Header(
            name=metadata["name"],
            parent=metadata["parent"],
            start=int(metadata["start"]),
            tokens=tokens.tobytes(),
            layer_keys=tuple(json.loads(metadata["layer_keys"])),
            has_snapshot="snapshot_crc32" in metadata,
        )
        if header.checksum() != int(metadata["header_crc32"]):
            raise DamagedError("its header does not match its checksum")
    return header


def read_part(path: Path, name: str, part: Part, shapes: Shapes) -> ByLayer:
    """Read and check the pages or the snapshot of the segment `name`, and nothing of the other."""
    with _opened(path) as file:
        keys = [key for key in file.tensors if key.startswith(f"{part}.")]
        layers = {int(key.removeprefix(f"{part}.")): file.read(key) for key in keys}
        if _checksum(name, layers) != int(file.metadata[f"{part}_crc32"]):
            raise DamagedError(f"the checksum of its {part} is wrong")
    if shapes != {layer: each.shape for layer, each in layers.items() if each.dtype == np.uint8}:
        raise DamagedError(f"the model has other sizes than its {part}")
    return layers


class _Reader:
    """A safetensors reader that uses plain reads.

    The library's reader maps the file, so it would wait for the disk while it holds the GIL.
    """

    def __init__(self, file: BinaryIO) -> None:
        length = int.from_bytes(file.read(8), "little")
        if length > _MAX_HEADER_BYTES:
            raise DamagedError("it has no safetensors header")
        self.tensors: dict[str, Any] = json.loads(file.read(length))
        self.metadata: Mapping[str, str] = self.tensors.pop("__metadata__")
        if not all(isinstance(value, str) for value in self.metadata.values()):
            raise DamagedError("its metadata is not text")
        if (version := int(self.metadata["version"])) > VERSION:
            raise NewerVersionError(f"it has format version {version}")
        self._file, self._origin = file, 8 + length
        self._size = os.fstat(file.fileno()).st_size - self._origin
        if max(tensor["data_offsets"][1] for tensor in self.tensors.values()) != self._size:
            raise DamagedError("it is not as long as its header says")

    def read(self, key: str) -> NDArray[Any]:
        tensor = self.tensors[key]
        start, end = tensor["data_offsets"]
        if not 0 <= start <= end <= self._size:
            raise DamagedError("its header points outside it")
        content = np.empty(end - start, np.uint8)
        rest, offset = content.data, self._origin + start
        while rest:  # a read that meets a bad sector ends early, and the next one has the error
            count = os.preadv(self._file.fileno(), [rest], offset)
            if not count:
                raise DamagedError("it is not as long as its header says")
            rest, offset = rest[count:], offset + count
        return content.view(_DTYPES[tensor["dtype"]]).reshape(tensor["shape"])


@contextmanager
def _opened(path: Path) -> Iterator[_Reader]:
    # Opening a pipe would otherwise wait for a writer.
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            raise DamagedError("it is not a regular file")
        try:
            yield _Reader(file)
        except (LookupError, ValueError, TypeError, AttributeError, RecursionError) as error:
            raise DamagedError(f"it cannot be parsed: {error!r:.200}") from None


def _checksum(name: str, layers: ByLayer) -> int:
    """The CRC-32 of a part and its segment's name, so that no other file can pass for it."""
    checksum = zlib.crc32(name.encode())
    for layer, array in sorted(layers.items()):
        checksum = zlib.crc32(json.dumps([layer, array.dtype.name, array.shape]).encode(), checksum)
        checksum = zlib.crc32(array.reshape(-1).data, checksum)
    return checksum
