"""Brings tensors' bytes from the file to a device."""

import mmap
import os
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from queue import SimpleQueue

import torch
from torch import Tensor

from finback.weights import bus_errors
from finback.weights.tensors import TensorInfo, TensorReader, cut_short

READ_BYTES = 8 * 2**20
READERS = 16
LARGE_BYTES = 64 * 2**20  # the hole that a smaller tensor leaves is soon filled by others


@contextmanager
def open_reader(device: torch.device) -> Iterator[Callable[[TensorInfo], Tensor]]:
    """Yields a function from a tensor to its bytes, u8 [n], on the device."""
    with TensorReader() as files, ThreadPoolExecutor(READERS, "finback-read") as threads:
        if device.type == "cpu":
            yield _Mapper(files, threads).read
        else:
            uploader = _Uploader(device, files, threads)
            yield uploader.read
            uploader.return_large_block()


def shares_host_ram(device: torch.device) -> bool:
    """Whether a GPU is integrated, so that the page cache competes with it for memory."""
    return device.type == "cuda" and bool(torch.cuda.get_device_properties(device).is_integrated)


class _Mapper:
    """Reads for the CPU, which computes from the mapped file wherever a tensor is in place."""

    def __init__(self, files: TensorReader, threads: Executor) -> None:
        self._files = files
        self._threads = threads
        self._mappings: dict[Path, Tensor] = {}

    def read(self, tensor: TensorInfo) -> Tensor:
        # Kernels index memory with a routing table, so a write to its file must not reach it.
        if tensor.extent is None or tensor.format.name == "I32":
            data = torch.empty(tensor.nbytes, dtype=torch.uint8, device="cpu")
            fill(data, tensor, self._files, self._threads)
            return data
        path, offset, size = tensor.extent
        if path not in self._mappings:
            self._mappings[path] = map_file(path)
        data = self._mappings[path][offset:][:size]
        if len(data) < size:
            raise cut_short(path)
        return data


class _Uploader:
    """Reads for a GPU, with large reads through a few pinned buffers.

    Copying to a GPU from a mapping crawls on network file systems and stalls on Strix Halo.
    """

    def __init__(self, device: torch.device, files: TensorReader, threads: Executor) -> None:
        self._device = device
        self._files = files
        self._threads = threads
        self._evicts = shares_host_ram(device)
        self._last_bytes = 0
        self._buffers: SimpleQueue[Tensor] = SimpleQueue()
        for _ in range(READERS):
            self._buffers.put(
                torch.empty(READ_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
            )

    def read(self, tensor: TensorInfo) -> Tensor:
        if tensor.nbytes != self._last_bytes:  # one of the same size takes the block whole
            self.return_large_block()
        self._last_bytes = tensor.nbytes
        data = torch.empty(tensor.nbytes, dtype=torch.uint8, device=self._device)
        cuda_stream = torch.cuda.current_stream(self._device)

        def upload(start: int) -> None:
            target, buffer = data[start : start + READ_BYTES], self._buffers.get()
            try:
                self._files.read_into(buffer.numpy()[: len(target)], tensor, start)
                # The device first, or leaving the block would open a context on the first GPU.
                with torch.cuda.device(self._device), torch.cuda.stream(cuda_stream):
                    target.copy_(buffer[: len(target)], non_blocking=True)
                    copied = cuda_stream.record_event()
                copied.synchronize()
            finally:
                self._buffers.put(buffer)

        list(self._threads.map(upload, range(0, tensor.nbytes, READ_BYTES)))
        # After each read, the large pages of the cache that straddle two reads would stay.
        if self._evicts:
            self._files.evict(tensor)
        return data

    def return_large_block(self) -> None:
        """Give the driver back the block that the last matrix passed through to be packed.

        If torch carved a small tensor from that block, the rest could never go back to the driver.
        """
        if self._last_bytes >= LARGE_BYTES:
            with torch.cuda.device(self._device):
                torch.cuda.empty_cache()


def map_file(path: Path, offset: int = 0, size: int = 0) -> Tensor:
    """A read-only mapping, from an offset on a page's edge. It lasts as long as its tensors.

    What the file can no longer supply reads as zeros, and fails the next check of a `FileWatch`.
    """
    with path.open("rb") as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        mapping = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ, offset=offset)
        data = torch.frombuffer(mapping, dtype=torch.uint8)
        bus_errors.guard(mapping, data.data_ptr(), os.fstat(file.fileno()))
        return data


def fill(data: Tensor, tensor: TensorInfo, files: TensorReader, threads: Executor) -> None:
    """Read a whole tensor into host memory, on all of the threads."""
    out = data.numpy()

    def read(start: int) -> None:
        files.read_into(out[start : start + READ_BYTES], tensor, start)

    list(threads.map(read, range(0, tensor.nbytes, READ_BYTES)))
