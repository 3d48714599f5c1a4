"""Brings tensors' bytes from the file to a device."""

import mmap
import os
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from queue import SimpleQueue

import torch
from torch import Tensor

from finback.core.errors import ModelFileError
from finback.weights.checkpoint import TensorInfo

PIECE_BYTES = 16 * 2**20
READERS = 8


@contextmanager
def open_reader(device: torch.device) -> Iterator[Callable[[TensorInfo], Tensor]]:
    """Yields a function from a tensor to its bytes, u8 [n], on the device."""
    if device.type == "cpu":
        yield _Mapper().read
    else:
        with ThreadPoolExecutor(READERS, "finback-read") as threads:
            yield _Uploader(device, threads).read


class _Mapper:
    """The CPU computes straight from the file."""

    def __init__(self) -> None:
        self._files: dict[Path, Tensor] = {}

    def read(self, tensor: TensorInfo) -> Tensor:
        if tensor.path not in self._files:
            self._files[tensor.path] = map_file(tensor.path)
        data = self._files[tensor.path][tensor.offset :][: tensor.nbytes]
        if len(data) < tensor.nbytes:
            raise _shrunk(tensor)
        return data


class _Uploader:
    """Large reads through a few pinned buffers.

    Copying to a GPU from a mapping crawls on network file systems and stalls on Strix Halo.
    """

    def __init__(self, device: torch.device, threads: ThreadPoolExecutor) -> None:
        self._device = device
        self._threads = threads
        self._buffers: SimpleQueue[Tensor] = SimpleQueue()
        for _ in range(READERS):
            self._buffers.put(
                torch.empty(PIECE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
            )

    def read(self, tensor: TensorInfo) -> Tensor:
        data = torch.empty(tensor.nbytes, dtype=torch.uint8, device=self._device)
        stream = torch.cuda.current_stream(self._device)

        def upload(start: int) -> None:
            piece, buffer = data[start : start + PIECE_BYTES], self._buffers.get()
            try:
                read_into(buffer.numpy().data[: len(piece)], tensor, start)
                # The device first, or leaving the stream would open a context on the first GPU.
                with torch.cuda.device(self._device), torch.cuda.stream(stream):
                    piece.copy_(buffer[: len(piece)], non_blocking=True)
                    copied = stream.record_event()
                copied.synchronize()
            finally:
                self._buffers.put(buffer)

        list(self._threads.map(upload, range(0, tensor.nbytes, PIECE_BYTES)))
        return data


def map_file(path: Path, offset: int = 0, size: int = 0) -> Tensor:
    """A read-only mapping, from an offset on a page's edge. It lasts as long as its tensors."""
    with path.open("rb") as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        mapping = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ, offset=offset)
        return torch.frombuffer(mapping, dtype=torch.uint8)


def read_into(buffer: memoryview, tensor: TensorInfo, start: int, descriptor: int = -1) -> None:
    """Fill a buffer with a tensor's bytes from `start` on. Opens its file if none is given."""
    offset = tensor.offset + start
    try:
        if descriptor < 0:
            with tensor.path.open("rb", buffering=0) as file:
                return read_into(buffer, tensor, start, file.fileno())
        while buffer:
            count = os.preadv(descriptor, [buffer], offset)
            if count == 0:
                raise _shrunk(tensor)
            buffer, offset = buffer[count:], offset + count
    except OSError as error:
        raise ModelFileError(f"Cannot load {tensor.path}: {error.strerror}.") from None


def _shrunk(tensor: TensorInfo) -> ModelFileError:
    return ModelFileError(f"Cannot load {tensor.path}: the file was cut short while loading.")
