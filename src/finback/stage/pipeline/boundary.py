"""Carries streams from one lane to the next."""

import logging
from dataclasses import dataclass

import torch
from torch import Tensor

from finback.core.errors import DeviceError
from finback.model.forward import HiddenStates
from finback.stage.lane import Lane

PATTERN_VALUES = 1 << 18

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Parcel:
    """A copy of the streams that the sender's next step cannot overwrite."""

    values: Tensor
    ready: torch.cuda.Event | None


class Boundary:
    """`send` runs in the sending lane's thread, and `receive` in the other's.

    Each allocates on its own lane, and so from the scratch that its stage has reserved.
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
                *(sender.device, receiver.device),
            )
        if not self.direct and not self._delivers():
            raise DeviceError(f"Copies from {sender.device} to {receiver.device} arrive damaged.")

    def send(self, hidden: HiddenStates) -> Parcel:
        with self._sender.current():
            values = hidden.values
            kept = values.clone() if self.direct else values.to("cpu", non_blocking=True)
        return Parcel(kept, self._sender.mark())

    def receive(self, parcel: Parcel) -> HiddenStates:
        lane = self._receiver
        if lane.cuda_stream is None:
            if parcel.ready:
                parcel.ready.synchronize()
            return HiddenStates(parcel.values)
        if parcel.ready:
            lane.cuda_stream.wait_event(parcel.ready)
        if parcel.values.is_cuda:
            return HiddenStates(self._copy_directly(parcel.values))
        with lane.current():
            return HiddenStates(parcel.values.to(lane.device, non_blocking=True))

    def _copy_directly(self, values: Tensor) -> Tensor:
        """torch makes the copy wait for the receiving lane, and that lane for the copy."""
        assert self._receiver.cuda_stream is not None
        with self._outlet.current(), self._receiver.current():
            arrived = values.to(self._receiver.device, non_blocking=True, copy=True)
        values.record_stream(self._receiver.cuda_stream)
        return arrived

    def _delivers(self) -> bool:
        pattern = torch.arange(1, PATTERN_VALUES + 1, dtype=torch.float32, device="cpu")
        with self._sender.current():
            sent = HiddenStates(pattern.to(self._sender.device))
        received = self.receive(self.send(sent))
        with self._receiver.current():
            return torch.equal(received.values.cpu(), pattern)
