"""What a stage asks of a drafter.

Neither call reads a device value on the host, so both can be captured in a graph. A drafter's
state is one window for each of its blocks, addressed by position like any other. Whatever is in
those windows, a drafter returns valid tokens: a wrong row costs acceptance and nothing else.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from finback.model.forward import HiddenStates, Transformer
from finback.ops.interface import Ops
from finback.ops.operands import Recent, SamplingBatch, Step


@dataclass(frozen=True)
class Tips:
    """Where each of n drafting sequences stands after a step. The tensors are i32 [n]."""

    rows: Tensor  # of its last accepted token, in the step's streams; any row for padding
    slots: Tensor
    positions: Tensor  # of that token; negative marks padding, whose slot and token are ignored
    tokens: Tensor  # drawn from that row
    draws: SamplingBatch  # the sequence's options; their positions are ignored

    def draw(self, ops: Ops, logits: Tensor, index: int) -> Tensor:
        """Each sequence's `index`th draft, with the noise that the main model will draw it with."""
        integers = self.draws.integers.clone()
        integers[:, 1] = self.positions + (2 + index)
        # A failed draw is -1. Any token may stand in for it, since drafts are verified.
        return ops.sample(logits, SamplingBatch(integers, self.draws.floats)).clamp(min=0)


class Drafter(Protocol):
    @property
    def taps(self) -> Sequence[int]:
        """The layers to tap in the main model's forward pass."""

    @property
    def max_drafts(self) -> int: ...

    def observe(
        self, step: Step, hidden: HiddenStates, tapped: Sequence[Tensor], drawn: Tensor
    ) -> None:
        """Write the window rows of a step that the main model has run. Must follow every step.

        `drawn` is i32 [T]: the token that the main model drew from each row, or -1.
        """

    def draft(self, hidden: HiddenStates, tips: Tips, count: int) -> Tensor:
        """i32 [n, count], for the positions from `tips.positions` + 2 on.

        Follows `observe` of the same step. `count` is from 1 to `max_drafts`.
        """


def keep(ops: Ops, windows: Sequence[Recent], step: Step) -> None:
    """Write observed rows into their rings, and into the snapshots that the step saves."""
    if step.watch:
        step.watch(windows)
    ops.store_window(windows, step)


def windows_only(body: Transformer, tokens: Tensor, places: Sequence[Tensor]) -> Step:
    """A step for layers that have no pages. `places` are the four columns of a step's."""
    slots = len(body.layers[0][1].window)
    no_pages = torch.empty(slots, 1, dtype=torch.int32, device=tokens.device)
    return Step(tokens, torch.stack(list(places), dim=1), no_pages, reach=0)
