"""Copies tensors from one lane to the next."""

import logging
from dataclasses import dataclass

import torch
from torch import Tensor

from finback.core.errors import DeviceError
from finback.stage.lane import Lane

PATTERN_VALUES = 1 << 18

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Transfer:
    """A copy of the hidden states or the outcomes that the sender's next step cannot overwrite."""

    values: Tensor
    ready: torch.cuda.Event | None  # follows the copy, unless that was done on the host


class Boundary:
    """The way from one lane to the next: device to device if that works, or through the host.

    `send` runs in the sending lane's thread, and `receive` in the other's. Each allocates on its
    own lane, and so from the scratch that its stage has reserved.
    torch pins the target of a non-blocking copy to the host, and reuses it only after any copy
    from it has finished.
    """

    def __init__(self, sender: Lane, receiver: Lane) -> None:
        self._sender = sender
        self._receiver = receiver
        # torch queues a direct copy on the sending device, where it must not wait for later steps.
        self._outlet = Lane(str(sender.device))
        self.direct = sender.device.type == receiver.device.type == "cuda"
        # Some boards advertise copies between GPUs and deliver zeros.
        if self.direct and not self._delivers():
            self.direct = False
            _log.warning(
                "Copies from %s to %s arrive damaged, so they go through host memory, which is "
                "slower.",
                sender.device,
                receiver.device,
            )
        if not self.direct and not self._delivers():
            raise DeviceError(f"Copies from {sender.device} to {receiver.device} arrive damaged.")

    def send(self, values: Tensor) -> Transfer:
        with self._sender.current():
            kept = values.clone() if self.direct else values.to("cpu", non_blocking=True)
        return Transfer(kept, self._sender.mark())

    def receive(self, transfer: Transfer) -> Tensor:
        lane = self._receiver
        if lane.cuda_stream is None:
            if transfer.ready:
                transfer.ready.synchronize()
            return transfer.values
        if transfer.ready:
            lane.cuda_stream.wait_event(transfer.ready)
        if transfer.values.is_cuda:
            return self._copy_directly(transfer.values)
        with lane.current():
            return transfer.values.to(lane.device, non_blocking=True)

    def _copy_directly(self, values: Tensor) -> Tensor:
        """Copy between GPUs. torch makes the copy and the receiving lane wait for each other."""
        assert self._receiver.cuda_stream is not None
        with self._outlet.current(), self._receiver.current():
            arrived = values.to(self._receiver.device, non_blocking=True, copy=True)
        values.record_stream(self._receiver.cuda_stream)
        return arrived

    def _delivers(self) -> bool:
        """Whether a known pattern crosses unchanged."""
        pattern = torch.arange(1, PATTERN_VALUES + 1, dtype=torch.float32, device="cpu")
        with self._sender.current():
            sent = pattern.to(self._sender.device)
        received = self.receive(self.send(sent))
        with self._receiver.current():
            return torch.equal(received.cpu(), pattern)
