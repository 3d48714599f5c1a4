"""DSpark: a few blocks that draft several tokens in one pass.

Its windows hold projections of the main model's streams. The drafts start as noise tokens that
see those windows and each other, and a low-rank table then makes each depend on the one before.
Drafting writes no state. Its confidence head is not run, since the engine measures acceptance.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from finback.core.config import Config
from finback.model.drafters.interface import Tips, keep, windows_only
from finback.model.forward import HiddenStates, Transformer
from finback.ops.operands import Matrix, Recent, Step


@dataclass(frozen=True, kw_only=True)
class Dspark:
    config: Config
    body: Transformer  # its blocks, between the main model's embedding and output matrix
    taps: Sequence[int]
    max_drafts: int  # the size of a block, all of which runs however few drafts are wanted
    noise_token: int
    main_proj: Matrix
    main_norm: Tensor
    kv: Sequence[Matrix]  # each block's, apart from its queries
    markov_w1: Matrix  # a table, in the file's order
    markov_w2: Matrix
    unit_gain: Tensor  # ones, for the widest input

    def observe(
        self, step: Step, hidden: HiddenStates, tapped: Sequence[Tensor], drawn: Tensor
    ) -> None:
        ops = self.body.ops
        joined = self._project_unbounded(torch.cat(list(tapped), dim=1), self.main_proj)
        x = ops.rms_norm(joined, self.main_norm)
        cos_sin = self.body.rope.cos_sin(step.places[:, 0])[0].token
        recents = []
        for (layer, state), kv in zip(self.body.layers, self.kv, strict=True):
            rows = ops.window_kv(ops.linear(x, kv), layer.attention.kv_norm, cos_sin)
            recents.append(Recent(rows, state.window))
        keep(ops, recents, step)

    def draft(self, hidden: HiddenStates, tips: Tips, count: int) -> Tensor:
        ops = self.body.ops
        drafts = [tips.tokens.clamp(min=0) * (tips.positions >= 0)]
        # Draft by draft, so that each one's rows are adjacent.
        blocks = self._run_blocks(tips, drafts[0])[:, :count].transpose(0, 1).contiguous()
        logits = self.body.logits(HiddenStates(blocks.flatten(0, 1)))
        for index, alone in enumerate(logits.chunk(count)):
            bias = self._project_unbounded(ops.embed(self.markov_w1, drafts[-1]), self.markov_w2)
            drafts.append(tips.draw(ops, bias.add_(alone), index))
        return torch.stack(drafts[1:], dim=1)

    def _run_blocks(self, tips: Tips, first: Tensor) -> Tensor:
        """f32 [n, block, S, D]. Padding becomes a block at position 0, which reads no state."""
        config, size, real = self.config, self.max_drafts, tips.positions >= 0
        tokens = first.new_full((len(first), size), self.noise_token)
        tokens[:, 0] = first
        slots, starts = (
            (column * real)[:, None].expand(-1, size) for column in (tips.slots, tips.positions + 1)
        )
        positions = starts + torch.arange(size, dtype=torch.int32, device=starts.device)
        places = [column.flatten() for column in (positions, slots, starts, starts + size)]
        step = windows_only(self.body, tokens.flatten(), places)
        hidden = HiddenStates(
            self.main_norm.new_empty(tokens.numel(), config.hc_mult, config.hidden_size)
        )
        self.body.embed(step.tokens, hidden)
        return self.body.forward(hidden, step).values.view(*tokens.shape, config.hc_mult, -1)

    def _project_unbounded(self, x: Tensor, matrix: Matrix) -> Tensor:
        """For f32 values that an input's type may not hold: scaled down, and the product up."""
        ops = self.body.ops
        scaled = ops.rms_norm(x, self.unit_gain[: x.shape[1]])
        rms = (x.square().mean(1, keepdim=True) + self.config.norm_eps).sqrt()
        return ops.linear(scaled, matrix).mul_(rms)
