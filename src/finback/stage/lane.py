"""A device and a queue on it. Consecutive stages on one device share a lane."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


class Lane:
    def __init__(self, device: str) -> None:
        self.device = torch.device(device)
        self.cuda_stream = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None
        self._buffers: weakref.WeakValueDictionary[str, Tensor] = weakref.WeakValueDictionary()

    @contextmanager
    def current(self) -> Iterator[None]:
        """Selects the device and the queue, in whichever thread enters."""
        if self.cuda_stream is None:
            yield
            return
        # `torch.cuda.stream` does the same in several times as long, and this is on a token's path.
        with torch.cuda.device(self.cuda_stream.device_index):
            previous = torch.accelerator.current_stream(self.cuda_stream.device_index)
            torch.accelerator.set_stream(self.cuda_stream)
            try:
                yield
            finally:
                torch.accelerator.set_stream(previous)

    def handover(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """A buffer that the lane's stages use in turn. It is freed with the last that holds it."""
        buffer = self._buffers.get(name)
        if buffer is None:
            buffer = self._buffers[name] = torch.zeros(shape, dtype=dtype, device=self.device)
        return buffer

    def mark(self) -> torch.cuda.Event | None:
        """An event after all that is queued so far. The CPU has nothing to wait for."""
        return None if self.cuda_stream is None else self.cuda_stream.record_event()

    def drain(self) -> None:
        if self.cuda_stream is not None:
            self.cuda_stream.synchronize()
