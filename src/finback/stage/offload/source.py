"""Where a layer's offloaded experts are kept on the host, and how they reach the GPU from there."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from torch import Tensor

from finback.ops.operands import Experts
from finback.ops.triton import residency
from finback.ops.triton.launcher import Launcher
from finback.stage.offload.ring import Ring
from finback.stage.runner.inputs import on_device
from finback.weights.tensors import TensorInfo

OnHost = Callable[[Callable[[], None]], None]
"""Runs work on the host: at once, or between two segments of the CUDA graph being captured."""


class ExpertSource(Protocol):
    """The host's copy of all of one layer's routed experts, in the file's layout."""

    @property
    def needs_host(self) -> bool:
        """Whether a fetch waits for the host, and so cuts the CUDA graph and is never early."""

    def fetch(self, launch: Launcher, pool: Experts, moves: Tensor, only: range) -> None:
        """Queue some `moves` of a `Residency` into `pool`, on the current CUDA stream."""

    def host_bytes(self, map_tensor: Callable[[TensorInfo], Tensor]) -> Sequence[Tensor] | None:
        """Gate, up and down for the CPU to compute from, or None if that would take a copy."""


@dataclass(frozen=True)
class PinnedSource:
    """Experts in pinned memory, which a kernel reads over the bus with no help from the host."""

    matrices: Sequence[Tensor]  # the bytes of gate, up and down
    members: Tensor  # i32 [experts] on the device: each one's place in the matrices

    @property
    def needs_host(self) -> bool:
        return False

    def fetch(self, launch: Launcher, pool: Experts, moves: Tensor, only: range) -> None:
        residency.fetch(launch, self.matrices, self.members, pool, moves, only)

    def host_bytes(self, map_tensor: Callable[[TensorInfo], Tensor]) -> Sequence[Tensor] | None:
        return self.matrices


@dataclass(frozen=True)
class FileSource:
    """Experts that are not pinned. The host reads each miss from the file into a pinned ring."""

    tensors: Sequence[TensorInfo]  # gate, up and down
    ring: Ring
    on_host: OnHost

    @property
    def needs_host(self) -> bool:
        return True

    def fetch(self, launch: Launcher, pool: Experts, moves: Tensor, only: range) -> None:
        if launch.compile_only:  # no kernel has run, so there are no moves to read
            residency.fetch(launch, [pool.gate.data] * 3, moves, pool, moves, only)
            return

        def fetch_through_ring() -> None:
            count, *pairs = moves.tolist()
            experts = pairs[: 2 * count : 2][only.start : only.stop]

            def fetch_group(group: range, matrices: Sequence[Tensor]) -> None:
                places = np.zeros(self.tensors[0].shape[0], np.int32)
                places[experts[group.start : group.stop]] = range(len(group))
                members = on_device(places, launch.device)
                part = only[group.start : group.stop]
                residency.fetch(launch, matrices, members, pool, moves, part)

            self.ring.read_groups(self.tensors, experts, fetch_group)

        self.on_host(fetch_through_ring)

    def host_bytes(self, map_tensor: Callable[[TensorInfo], Tensor]) -> Sequence[Tensor] | None:
        if not all(tensor.in_place for tensor in self.tensors):  # assembled ones have no pages
            return None
        return [map_tensor(tensor) for tensor in self.tensors]
