"""What a stage asks of a model drafter, for speculative decoding.

Neither call reads a device value on the host, so both can be captured in a CUDA graph. A drafter's
KV cache is one window for each of its blocks, addressed by position like any other. Whatever is in
those windows, a drafter returns valid tokens: a wrong KV entry costs acceptance and nothing else.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from finback.model.forward import HiddenStates, Transformer
from finback.model.kv_cache import show_to_snapshots
from finback.ops.interface import Ops
from finback.ops.operands import Recent, SamplingBatch, Step


@dataclass(frozen=True)
class Tips:
    """Where each of n drafting sequences stands after a step. The tensors are i32 [n]."""

    indices: Tensor  # of the last accepted token in the step's hidden states; any for padding
    slots: Tensor
    positions: Tensor  # of that token; negative marks padding, whose slot and token are ignored
    tokens: Tensor  # what the main model sampled after that token
    sampling: SamplingBatch  # each sequence's options, whose positions are ignored

    @property
    def is_real(self) -> Tensor:
        """Which sequences are not padding, as bool [n]. Multiplying by it zeroes the others."""
        return self.positions >= 0

    def sample(self, ops: Ops, logits: Tensor, index: int) -> Tensor:
        """Sample each sequence's `index`th draft, with the noise that the main model will use."""
        integers = self.sampling.integers.clone()
        integers[:, 1] = self.positions + (2 + index)
        # A failed sample is -1. Any token may stand in for it, since drafts are verified.
        return ops.sample(logits, SamplingBatch(integers, self.sampling.floats)).clamp(min=0)


class Drafter(Protocol):
    """A small model that follows the main model's steps, and drafts the tokens after them."""

    @property
    def taps(self) -> Sequence[int]:
        """The layers to tap in the main model's forward pass."""

    def observe(
        self, step: Step, hidden: HiddenStates, tapped: Sequence[Tensor], sampled: Tensor
    ) -> None:
        """Write the window KV of a step that the main model has run. It must follow every step.

        `sampled` is i32 [T]: the token that the main model sampled after each token, or -1.
        """

    def draft(self, hidden: HiddenStates, tips: Tips, count: int) -> Tensor:
        """Draft tokens i32 [n, count] for the positions from `tips.positions` + 2 on.

        It must follow `observe` of the same step. `count` is at most a DSpark's block, and
        for MTP well below `SPARE_POSITIONS`, since each of its drafts writes a ring position.
        """


def store_windows(ops: Ops, windows: Sequence[Recent], step: Step) -> None:
    """Write observed window KV into its rings, and into the snapshots that the step saves."""
    show_to_snapshots(windows, step)
    ops.store_window(windows, step)


def window_only_step(body: Transformer, tokens: Tensor, places: Sequence[Tensor]) -> Step:
    """A step for layers that have no pages. `places` are the four columns of `Step.places`."""
    _, cache = body.layers[0]
    no_pages = torch.empty(len(cache.window), 1, dtype=torch.int32, device=tokens.device)
    return Step(tokens, torch.stack(list(places), dim=1), no_pages, reach=0)


def window_cos_sin(body: Transformer, positions: Tensor) -> Tensor:
    """RoPE's cosines and sines for a drafter's window KV, which all its blocks share."""
    block, _ = body.layers[0]
    return body.rope.cos_sin(positions)[block.spec.attention.ratio].token
