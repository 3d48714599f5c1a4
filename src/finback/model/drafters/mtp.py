"""MTP: one block that turns the hidden state at position t, and token t + 1, into token t + 2.

Its window KV at t therefore depends on token t + 1. The last position of a span that samples
nothing, such as a prompt's chunk, is paired with its own token instead, and the last of a saved
snapshot with the token that followed when it was saved. Either is one wrong KV entry in 128.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from finback.model.drafters.interface import Tips, store_windows, window_cos_sin, window_only_step
from finback.model.forward import HiddenStates, Transformer
from finback.ops.operands import PADDING_END, Matrix, Recent, Residual, Step


@dataclass(frozen=True, kw_only=True)
class Mtp:
    """The `Drafter` that runs a multi-token prediction (MTP) block."""

    body: Transformer  # its block, between the main model's embedding and output matrix
    enorm: Tensor
    hnorm: Tensor
    e_proj: Matrix
    h_proj: Matrix
    wkv: Matrix  # the block's KV projection, not fused with its queries'

    taps: Sequence[int] = ()

    def observe(
        self, step: Step, hidden: HiddenStates, tapped: Sequence[Tensor], sampled: Tensor
    ) -> None:
        ops = self.body.ops
        [(layer, cache)] = self.body.layers
        positions, _, _, ends = step.places.unbind(1)
        following = torch.where(positions + 1 < ends, step.tokens.roll(-1), step.tokens)
        paired = self._paired(hidden, torch.where(sampled >= 0, sampled, following))
        x, _ = ops.hc_pre(Residual(paired.values), layer.hc_attn)
        cos_sin = window_cos_sin(self.body, positions)
        kv = ops.window_kv(ops.linear(x, self.wkv), layer.attention.kv_norm, cos_sin)
        store_windows(ops, [Recent(kv, cache.window)], step)

    def draft(self, hidden: HiddenStates, tips: Tips, count: int) -> Tensor:
        """Draft one token at a time, with the block's output as the next hidden state.

        The KV entries that this writes lie ahead of the sequence, where `observe` overwrites them
        before they are read again; the first is the one that `observe` has just written.
        """
        real = tips.is_real
        hidden = HiddenStates(hidden.values.index_select(0, tips.indices))
        drafts = [tips.tokens.clamp(min=0) * real]
        for index in range(count):
            positions = (tips.positions + index) * real
            ends = torch.where(real, positions + 1, PADDING_END)
            places = (positions, tips.slots * real, positions, ends)
            step = window_only_step(self.body, drafts[-1], places)
            hidden = self.body.forward(self._paired(hidden, drafts[-1]), step)
            drafts.append(tips.sample(self.body.ops, self.body.logits(hidden), index))
        return torch.stack(drafts[1:], dim=1)

    def _paired(self, hidden: HiddenStates, following: Tensor) -> HiddenStates:
        """The block's input: each hidden state combined with the token that follows it."""
        ops, embedding = self.body.ops, self.body.embedding
        assert embedding is not None
        token = ops.linear(ops.rms_norm(ops.embed(embedding, following), self.enorm), self.e_proj)
        past = ops.linear(ops.rms_norm(hidden.values.flatten(0, 1), self.hnorm), self.h_proj)
        return HiddenStates(past.view_as(hidden.values).add_(token[:, None]))
