"""Where a layer's offloaded experts are kept on the host, and how they reach the GPU from there."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from finback.ops.operands import Experts
from finback.ops.triton import residency
from finback.ops.triton.launcher import Launcher
from finback.stage.lane import Event
from finback.stage.offload.disk import Disk, Ring
from finback.stage.runner.inputs import on_device, send
from finback.weights.tensors import TensorInfo

OnHost = Callable[[Callable[[], None]], None]
"""Runs work on the host: at once, or between two segments of the CUDA graph being captured."""


class ExpertSource(Protocol):
    """The host's side of one layer's routed experts, which it has in the file's layout."""

    @property
    def needs_host(self) -> bool:
        """Whether a fetch waits for the host, and so cuts the CUDA graph and is never early."""

    def fetch(
        self, launch: Launcher, pool: Experts, moves: Tensor, only: range, *, adapts: bool = False
    ) -> None:
        """Queue some `moves` of a `Residency` into `pool`, on the current CUDA stream.

        If it `adapts`, RAM may keep what comes from the disk, in place of less used experts.
        """

    def host_bytes(self, map_tensor: Callable[[TensorInfo], Tensor]) -> Sequence[Tensor] | None:
        """Gate, up and down for the CPU to compute from, or None if that would take a copy."""


@dataclass(frozen=True)
class PinnedSource:
    """All of a layer's experts in pinned memory, which a kernel reads without the host's help."""

    matrices: Sequence[Tensor]  # the bytes of gate, up and down
    members: Tensor  # i32 [experts] on the device: 0, 1, ...

    @property
    def needs_host(self) -> bool:
        return False

    def fetch(
        self, launch: Launcher, pool: Experts, moves: Tensor, only: range, *, adapts: bool = False
    ) -> None:
        residency.fetch(launch, self.matrices, self.members, pool, moves, only)

    def host_bytes(self, map_tensor: Callable[[TensorInfo], Tensor]) -> Sequence[Tensor] | None:
        return self.matrices


class TieredSource:
    """Some of a layer's experts in *host slots* of pinned memory, and the others in the file.

    A kernel fetches from the host slots by a table on the device. The host overwrites a slot only
    after it has waited for the current CUDA stream, which every earlier fetch of the layer has
    joined, and it queues the new table before any later fetch.
    """

    def __init__(
        self,
        tensors: Sequence[TensorInfo],
        slots: Sequence[Tensor],
        recent_uses: NDArray[np.float64],
        *,
        needs_host: bool,
        disk: Disk,
        ring: Ring,
        on_host: OnHost,
        device: torch.device,
    ) -> None:
        """`slots` are gate, up and down, each u8 [host slots, bytes], and may have no rows.

        Unless it `needs_host`, every expert that a step can miss must have a host slot.
        """
        self.needs_host = needs_host
        self.recent_uses = recent_uses  # of each expert; `Rebalancer` keeps them up to date
        self._tensors = tensors
        self._slots = slots
        self._disk = disk
        self._ring = ring
        self._on_host = on_host
        self._device = device
        self._places = np.full(len(recent_uses), -1, np.int32)  # each expert's host slot
        self._members = torch.full((len(recent_uses),), -1, dtype=torch.int32, device=device)

    @property
    def pinned(self) -> set[int]:
        return set(np.flatnonzero(self._places >= 0).tolist())

    def load(self, experts: Sequence[int]) -> None:
        """Fill the host slots with the first of these experts."""
        places = dict(zip(experts, range(len(self._slots[0])), strict=False))
        self._disk.read(self._tensors, places, self._slots)
        self._publish(places)

    def fetch(
        self, launch: Launcher, pool: Experts, moves: Tensor, only: range, *, adapts: bool = False
    ) -> None:
        if len(self._slots[0]):
            residency.fetch(launch, self._slots, self._members, pool, moves, only)
        if self.needs_host and launch.compile_only:  # no kernel has run, so there are no moves
            residency.fetch(
                launch, self._ring.matrices(self._tensors), self._members, pool, moves, only
            )
        elif self.needs_host:
            self._on_host(partial(self.fetch_from_disk, launch, pool, moves, only, adapts=adapts))

    def fetch_from_disk(
        self, launch: Launcher, pool: Experts, moves: Tensor, only: range, *, adapts: bool = False
    ) -> None:
        """Wait for the device, and carry out the moves whose experts have no host slot."""
        count, *pairs = moves.tolist()
        experts = pairs[: 2 * count : 2][only.start : only.stop]
        missing = [expert for expert in experts if self._places[expert] < 0]
        if not missing:
            return

        def fetch_some(places: dict[int, int], matrices: Sequence[Tensor]) -> None:
            members = np.full_like(self._places, -1)
            members[list(places)] = list(places.values())
            residency.fetch(launch, matrices, on_device(members, self._device), pool, moves, only)

        admitted = self._make_room(missing) if adapts else {}
        with self._disk.reading(self._tensors, admitted, self._slots):
            passing = [expert for expert in missing if expert not in admitted]
            self._ring.read_groups(self._tensors, passing, fetch_some)
        if admitted:
            self._publish(admitted)
            fetch_some(admitted, self._slots)

    def replace(self, old: int, new: int) -> None:
        """Give an expert's host slot, if it has one, to another that has none."""
        if (place := int(self._places[old])) >= 0:
            fetched = Event(self._device)
            fetched.record()
            fetched.synchronize()
            self._places[old] = -1
            self._disk.read(self._tensors, {new: place}, self._slots)
            self._publish({new: place})

    def host_bytes(self, map_tensor: Callable[[TensorInfo], Tensor]) -> Sequence[Tensor] | None:
        if not all(tensor.in_place for tensor in self._tensors):  # assembled ones have no pages
            return None
        return [map_tensor(tensor) for tensor in self._tensors]

    def _make_room(self, missing: Sequence[int]) -> dict[int, int]:
        """Evict the least used experts for those of `missing` that are used more, with this use."""
        uses, held = self.recent_uses, np.flatnonzero(self._places >= 0)
        coolest = held[np.argsort(uses[held], kind="stable")]
        admitted = {}
        for expert, victim in zip(sorted(missing, key=lambda n: -uses[n]), coolest, strict=False):
            if uses[expert] + 1 > uses[victim]:
                admitted[expert], self._places[victim] = int(self._places[victim]), -1
        return admitted

    def _publish(self, places: dict[int, int]) -> None:
        self._places[list(places)] = list(places.values())
        send(self._places.copy(), self._members)
