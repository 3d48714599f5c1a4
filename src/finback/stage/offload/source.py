"""Where a layer's offloaded experts are kept on the host, and how they reach the GPU from there."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from finback.ops.operands import Experts
from finback.ops.triton.doorbell import await_answer
from finback.ops.triton.host_slots import Reads, ask
from finback.ops.triton.launcher import Launcher
from finback.ops.triton.residency import Residency
from finback.ops.triton.transfers import fetch


@dataclass(frozen=True)
class FileAccess:
    """A layer's way to the experts that have no host slot."""

    reads: Reads
    layer: int  # as a request names it
    spares: Sequence[Tensor]  # host slots that all layers share, for experts that pass through
    in_steps: bool  # whether a step can miss one; if not, all of them are anchored

    @property
    def most(self) -> int:
        """How many experts one request may have."""
        return min(len(self.spares[0]), len(self.reads.requests))


@dataclass(frozen=True)
class ExpertSource:
    """A layer's experts in pinned *host slots*, in the file's layout, and if need be in the file.

    A fetch is nothing but kernels, wherever its experts are, so the host never waits for one.
    """

    matrices: Sequence[Tensor]  # gate, up and down, each u8 [host slots, bytes]
    file: FileAccess | None = None  # unless every expert is pinned

    def fetch(
        self, launch: Launcher, residency: Residency, in_slots: Experts, moves: Tensor, only: range
    ) -> None:
        """Queue some of a step's moves into `in_slots`, on the current CUDA stream."""
        if self.file and self.file.in_steps:
            self._fetch_and_read(launch, residency, in_slots, moves, only, in_step=True)
        else:
            self.fetch_pinned(launch, residency, in_slots, moves, only)

    def fetch_between_steps(
        self, launch: Launcher, residency: Residency, in_slots: Experts, moves: Tensor, only: range
    ) -> None:
        """Queue moves outside any step, which may therefore name anchored experts."""
        if self.file:
            self._fetch_and_read(launch, residency, in_slots, moves, only, in_step=False)
        else:
            self.fetch_pinned(launch, residency, in_slots, moves, only)

    def fetch_pinned(
        self, launch: Launcher, residency: Residency, in_slots: Experts, moves: Tensor, only: range
    ) -> None:
        """Queue moves whose experts all have host slots, and so need no read."""
        fetch(launch, self._slots, self._slots, residency.host_slot, in_slots, moves, only)

    def _fetch_and_read(
        self,
        launch: Launcher,
        residency: Residency,
        in_slots: Experts,
        moves: Tensor,
        only: range,
        *,
        in_step: bool,
    ) -> None:
        """Queue moves in groups, whose pinned experts cross the bus while the CPU reads others."""
        file = self.file
        assert file is not None
        for first in range(0, len(only), file.most):
            group, reads = only[first : first + file.most], file.reads
            ask(launch, reads, residency, moves, group, file.layer, in_step=in_step)
            fetch(launch, self._slots, file.spares, reads.present, in_slots, moves, group)
            await_answer(launch, reads.bell)
            fetch(launch, self._slots, file.spares, reads.arriving, in_slots, moves, group)

    @property
    def _slots(self) -> Sequence[Tensor]:
        """The host slots. A kernel needs an address even where there are none."""
        return self.file.spares if self.file and not len(self.matrices[0]) else self.matrices
