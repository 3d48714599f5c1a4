"""DSpark: a few blocks that draft several tokens in one pass.

Its windows hold projections of the main model's hidden states. The drafts start as noise tokens
that see those windows and each other, and a low-rank table then makes each depend on the one
before. Drafting writes no KV. The confidence head is not run, since the engine measures acceptance.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from finback.core.config import Config
from finback.model.drafters.interface import Tips, store_windows, window_cos_sin, window_only_step
from finback.model.forward import HiddenStates, Transformer
from finback.ops.operands import Matrix, Recent, Step


@dataclass(frozen=True, kw_only=True)
class Dspark:
    """The `Drafter` that runs DSpark's weights."""

    config: Config
    body: Transformer  # its blocks, between the main model's embedding and output matrix
    taps: Sequence[int]
    block_size: int  # in tokens, all of which run however few drafts are wanted
    noise_token: int
    main_proj: Matrix
    main_norm: Tensor
    wkv: Sequence[Matrix]  # each block's KV projection, not fused with its queries'
    markov_w1: Matrix  # a table, in the file's order
    markov_w2: Matrix
    unit_gain: Tensor  # ones, for the widest input

    def observe(
        self, step: Step, hidden: HiddenStates, tapped: Sequence[Tensor], sampled: Tensor
    ) -> None:
        ops = self.body.ops
        joined = self._project_unbounded(torch.cat(list(tapped), dim=1), self.main_proj)
        x = ops.rms_norm(joined, self.main_norm)
        cos_sin = window_cos_sin(self.body, step.places[:, 0])
        recents = []
        for (layer, cache), wkv in zip(self.body.layers, self.wkv, strict=True):
            kv = ops.window_kv(ops.linear(x, wkv), layer.attention.kv_norm, cos_sin)
            recents.append(Recent(kv, cache.window))
        store_windows(ops, recents, step)

    def draft(self, hidden: HiddenStates, tips: Tips, count: int) -> Tensor:
        ops = self.body.ops
        drafts = [tips.tokens.clamp(min=0) * tips.is_real]
        # The transpose makes the logits of all sequences' first drafts adjacent, and so on.
        blocks = self._run_blocks(tips, drafts[0])[:, :count].transpose(0, 1).contiguous()
        logits = self.body.logits(HiddenStates(blocks.flatten(0, 1)))
        for index, unbiased in enumerate(logits.chunk(count)):
            bias = self._project_unbounded(ops.embed(self.markov_w1, drafts[-1]), self.markov_w2)
            drafts.append(tips.sample(ops, bias.add_(unbiased), index))
        return torch.stack(drafts[1:], dim=1)

    def _run_blocks(self, tips: Tips, first: Tensor) -> Tensor:
        """Run the blocks on each sequence's `first` token and noise -> [n, block, ...].

        Padding becomes a block at position 0, which reads nothing from the KV cache.
        """
        config, size, real = self.config, self.block_size, tips.is_real
        tokens = first.new_full((len(first), size), self.noise_token)
        tokens[:, 0] = first
        next_positions = tips.positions + 1
        slots = (tips.slots * real)[:, None].expand(-1, size)
        starts = (next_positions * real)[:, None].expand(-1, size)
        positions = starts + torch.arange(size, dtype=torch.int32, device=starts.device)
        places = [column.flatten() for column in (positions, slots, starts, starts + size)]
        step = window_only_step(self.body, tokens.flatten(), places)
        hidden = HiddenStates(
            self.main_norm.new_empty(tokens.numel(), config.hc_mult, config.hidden_size)
        )
        self.body.embed(step.tokens, hidden)
        outputs = self.body.forward(hidden, step).values
        return outputs.view(*tokens.shape, *outputs.shape[1:])

    def _project_unbounded(self, x: Tensor, matrix: Matrix) -> Tensor:
        """Project f32 values that may overflow f16, by scaling them down and the result up."""
        ops = self.body.ops
        scaled = ops.rms_norm(x, self.unit_gain[: x.shape[1]])
        length = torch.linalg.vector_norm(x, dim=1, keepdim=True)  # which makes no copy of `x`
        rms = (length.square() / x.shape[1] + self.config.norm_eps).sqrt()
        return ops.linear(scaled, matrix).mul_(rms)
