"""Makes experts in host memory readable by a GPU, in the file's layout."""

import mmap
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch
from torch import Tensor

from finback.stage.reader import READERS, map_file, read_into
from finback.weights.checkpoint import TensorInfo

PORTABLE_AND_MAPPED = 1 | 2
READ_ONLY = 8


class PinnedMemory:
    """Pins exact sizes, where torch's pinned allocator would round up to a power of two.

    The driver is called from threads of our own: a refusal stays behind as its thread's last
    error, and torch would raise that at the next launch.
    """

    def __init__(self, device: torch.device, *, copies: bool) -> None:
        self._device = device
        self._copies = copies
        self._regions: list[Tensor] = []
        self.copied_bytes = 0

    def pin(self, tensors: Sequence[TensorInfo]) -> list[Tensor] | None:
        """The tensors' bytes: the file's own pages, else copies. None if the driver refuses."""
        kept = len(self._regions)
        with ThreadPoolExecutor(READERS, "finback-pin") as threads:
            for attempt in (self._in_place, self._copy) if self._copies else (self._in_place,):
                pinned = [data for data in threads.map(attempt, tensors) if data is not None]
                if len(pinned) == len(tensors):
                    self.copied_bytes += sum(map(len, pinned)) if attempt == self._copy else 0
                    return pinned
                list(threads.map(self._unregister, self._regions[kept:]))
                del self._regions[kept:]
        return None

    @contextmanager
    def leaving_room(self, size: int) -> Iterator[None]:
        """Holds `size` of any quota that the driver has, so that the block cannot use it up."""
        region = torch.frombuffer(mmap.mmap(-1, size), dtype=torch.uint8)
        with ThreadPoolExecutor(1, "finback-pin") as thread:
            held = thread.submit(self._register, region, 0).result()
            if held:
                self._regions.pop()
            try:
                yield
            finally:
                if held:
                    thread.submit(self._unregister, region).result()

    def close(self) -> None:
        """No kernel may still be reading."""
        with ThreadPoolExecutor(READERS, "finback-unpin") as threads:
            list(threads.map(self._unregister, self._regions))
        self._regions.clear()

    def _in_place(self, tensor: TensorInfo) -> Tensor | None:
        # A mapping of its own, since neighbours share a page and no address can be pinned twice.
        skipped = tensor.offset % mmap.ALLOCATIONGRANULARITY
        region = map_file(tensor.path, tensor.offset - skipped, skipped + tensor.nbytes)
        return region[skipped:] if self._register(region, READ_ONLY) else None

    def _copy(self, tensor: TensorInfo) -> Tensor | None:
        region = torch.frombuffer(mmap.mmap(-1, tensor.nbytes), dtype=torch.uint8)
        if not self._register(region, 0):
            return None
        read_into(region.numpy().data, tensor, 0)
        return region

    def _register(self, region: Tensor, flags: int) -> bool:
        with torch.cuda.device(self._device):
            runtime = torch.cuda.cudart()
            flags |= PORTABLE_AND_MAPPED
            if int(runtime.cudaHostRegister(region.data_ptr(), len(region), flags)):
                return False
        self._regions.append(region)
        return True

    def _unregister(self, region: Tensor) -> None:
        with torch.cuda.device(self._device):
            torch.cuda.cudart().cudaHostUnregister(region.data_ptr())
