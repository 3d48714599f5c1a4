"""What the forward pass asks of the other ranks, where a stage is split by tensors.

Each rank holds the whole hidden states, and computes a part of every sub-layer's output and of the
logits. All ranks get the same bits back, since they must go on to choose the same experts.
"""

from typing import Protocol

from torch import Tensor

from finback.core.placement import WHOLE, Shard
from finback.ops.interface import Ops


class Ranks(Protocol):
    """The ranks that share a stage, as one of them sees them. All make the same calls in order."""

    @property
    def shard(self) -> Shard:
        """Which of them this one is."""

    def all_reduce(self, ops: Ops, outputs: tuple[Tensor, ...], /) -> tuple[Tensor, ...]:
        """Turn this rank's part of `Residual.outputs` into the sum of all ranks' parts.

        Where there are several ranks, each output must be f32 [T, 1, D].
        """

    def all_gather(self, columns: Tensor, /) -> Tensor:
        """Put each rank's f32 [T, n] side by side, as [T, ranks * n]."""


class _Alone:
    """The one rank of a stage that is not split."""

    shard = WHOLE

    def all_reduce(self, ops: Ops, outputs: tuple[Tensor, ...], /) -> tuple[Tensor, ...]:
        return outputs

    def all_gather(self, columns: Tensor, /) -> Tensor:
        return columns


ALONE: Ranks = _Alone()
