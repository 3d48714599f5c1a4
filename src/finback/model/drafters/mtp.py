"""MTP: one block that turns the streams at position t, and token t + 1, into token t + 2.

Its window row at t therefore depends on token t + 1. The last row of a span that draws nothing,
such as a prompt's chunk, is paired with its own token instead, and the last row of a saved
snapshot with the token that followed when it was saved. Either is one wrong row in 128.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from finback.model.drafters.interface import Tips, keep, windows_only
from finback.model.forward import HiddenStates, Transformer
from finback.ops.operands import PADDING_END, Matrix, Recent, Residual, Step


@dataclass(frozen=True, kw_only=True)
class Mtp:
    body: Transformer  # its block, between the main model's embedding and output matrix
    enorm: Tensor
    hnorm: Tensor
    e_proj: Matrix
    h_proj: Matrix
    kv: Matrix  # the block's, apart from its queries

    taps: Sequence[int] = ()
    max_drafts: int = 7  # each writes a ring's place, so well within the spare ones

    def observe(
        self, step: Step, hidden: HiddenStates, tapped: Sequence[Tensor], drawn: Tensor
    ) -> None:
        ops, ((layer, state),) = self.body.ops, self.body.layers
        positions, _, _, ends = step.places.unbind(1)
        following = torch.where(positions + 1 < ends, step.tokens.roll(-1), step.tokens)
        paired = self._paired(hidden, torch.where(drawn >= 0, drawn, following))
        x, _ = ops.hc_pre(Residual(paired.values), layer.attention_input)
        cos_sin = self.body.rope.cos_sin(positions)[0].token
        rows = ops.window_kv(ops.linear(x, self.kv), layer.attention.kv_norm, cos_sin)
        keep(ops, [Recent(rows, state.window)], step)

    def draft(self, hidden: HiddenStates, tips: Tips, count: int) -> Tensor:
        """The block's output stands in for the main model's streams from the second draft on.

        The rows that this writes lie ahead of the sequence, where `observe` overwrites them
        before they are read again; the first is the one that `observe` has just written.
        """
        real = tips.positions >= 0
        hidden = HiddenStates(hidden.values.index_select(0, tips.rows))
        drafts = [tips.tokens.clamp(min=0) * real]
        for index in range(count):
            positions = (tips.positions + index) * real
            ends = torch.where(real, positions + 1, PADDING_END)
            places = (positions, tips.slots * real, positions, ends)
            step = windows_only(self.body, drafts[-1], places)
            hidden = self.body.forward(self._paired(hidden, drafts[-1]), step)
            drafts.append(tips.draw(self.body.ops, self.body.logits(hidden), index))
        return torch.stack(drafts[1:], dim=1)

    def _paired(self, hidden: HiddenStates, following: Tensor) -> HiddenStates:
        ops, embedding = self.body.ops, self.body.embedding
        assert embedding is not None
        token = ops.linear(ops.rms_norm(ops.embed(embedding, following), self.enorm), self.e_proj)
        past = ops.linear(ops.rms_norm(hidden.values.flatten(0, 1), self.hnorm), self.h_proj)
        return HiddenStates(past.view_as(hidden.values).add_(token[:, None]))
