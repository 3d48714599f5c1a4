"""Pins offloaded experts in host memory, so that a GPU can read them in the file's layout."""

import math
import mmap
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

from finback.core.errors import PinningError
from finback.ops import doorbell
from finback.ops.triton.doorbell import Doorbell
from finback.stage.loading.reader import READERS, fill, map_file
from finback.weights.tensors import TensorInfo, TensorReader

PORTABLE_AND_MAPPED = 1 | 2
READ_ONLY = 8


class PinnedMemory:
    """The host memory that a stage has pinned for its experts.

    It pins exact sizes, where torch's pinned allocator would round up to a power of two. A stage on
    the CPU can read any host memory, so it asks no driver.

    The driver is called from threads of our own: a refusal stays behind as its thread's last
    error, and torch would raise that at the next launch.
    """

    def __init__(self, device: torch.device, *, copies: bool) -> None:
        self.device = device
        self._copies = copies
        self._regions: list[Tensor] = []
        self.doorbells: list[Doorbell] = []
        self.copied_bytes = 0  # of tensors that could have been pinned in place

    def pin(self, tensors: Sequence[TensorInfo]) -> list[Tensor] | None:
        """Pin the tensors in the file's own pages, or else as copies. None if the driver refuses.

        An assembled tensor has no pages in a file, so it is always a copy.
        """
        kept = len(self._regions)
        attempts = [self._in_place, self._blank] if self._copies else [self._in_place]
        with TensorReader() as files, ThreadPoolExecutor(READERS, "finback-pin") as threads:
            for attempt in attempts:
                pinned = [data for data in threads.map(attempt, tensors) if data is not None]
                if len(pinned) == len(tensors):
                    for tensor, data in zip(tensors, pinned, strict=True):
                        if attempt == self._blank or not tensor.in_place:
                            fill(data, tensor, files, threads)
                            self.copied_bytes += tensor.nbytes if tensor.in_place else 0
                    return pinned
                list(threads.map(self._unregister, self._regions[kept:]))
                del self._regions[kept:]
        return None

    def allocate(self, size: int) -> Tensor | None:
        """Pin `size` new bytes, which start on a page. Returns None if the driver refuses."""
        region = _anonymous(size)
        with ThreadPoolExecutor(READERS, "finback-pin") as threads:
            # The driver would fault the pages in one by one, at about 1 GB/s.
            pages = region[:: mmap.PAGESIZE].chunk(READERS)
            list(threads.map(lambda some: some.numpy().fill(0), pages))
            return region if threads.submit(self._register, region, 0).result() else None

    def buffer(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Pinned zeros that a stage cannot do without."""
        region = self.allocate(math.prod(shape) * dtype.itemsize)
        if region is None:
            raise PinningError(f"The driver of {self.device} will pin no memory for offload.")
        return region.view(dtype).view(shape)

    def doorbell(self) -> Doorbell:
        bell = Doorbell.over(self.buffer(doorbell.WORDS, dtype=torch.int64), self.device)
        self.doorbells.append(bell)
        return bell

    @contextmanager
    def leaving_room(self, size: int) -> Iterator[None]:
        """Hold back `size` bytes of any quota that the driver has, while the block pins."""
        region = _anonymous(size)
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
        """Unpin all of the memory. No kernel may still be reading it."""
        with ThreadPoolExecutor(READERS, "finback-unpin") as threads:
            list(threads.map(self._unregister, self._regions))
        self._regions.clear()

    def _in_place(self, tensor: TensorInfo) -> Tensor | None:
        if tensor.extent is None:
            return self._blank(tensor)
        path, offset, size = tensor.extent
        # Each tensor is mapped apart: neighbours share a page, and no address is pinned twice.
        skipped = offset % mmap.ALLOCATIONGRANULARITY
        region = map_file(path, offset - skipped, skipped + size)
        return region[skipped:] if self._register(region, READ_ONLY) else None

    def _blank(self, tensor: TensorInfo) -> Tensor | None:
        region = _anonymous(tensor.nbytes)
        return region if self._register(region, 0) else None

    def _register(self, region: Tensor, flags: int) -> bool:
        if self.device.type == "cuda":
            with torch.cuda.device(self.device):
                runtime = torch.cuda.cudart()
                flags |= PORTABLE_AND_MAPPED
                if int(runtime.cudaHostRegister(region.data_ptr(), len(region), flags)):
                    return False
        self._regions.append(region)
        return True

    def _unregister(self, region: Tensor) -> None:
        if self.device.type == "cuda":
            with torch.cuda.device(self.device):
                torch.cuda.cudart().cudaHostUnregister(region.data_ptr())


def _anonymous(size: int) -> Tensor:
    """Zeros in pages of their own. Huge ones are pinned sooner, and quicker for the CPU to read."""
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    pages.madvise(mmap.MADV_DONTFORK)  # or a fork would copy them all
    with suppress(OSError):  # a kernel may be built without huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.uint8)
