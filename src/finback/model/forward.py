"""The forward pass of a range of layers.

It reads no device value on the host, so a stage can capture it in a graph.
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from finback.model.attention import attention
from finback.model.kv_cache import KVCache, LayerCache
from finback.model.rope import Rope
from finback.model.weights import ExpertPredictor, Head, Layer
from finback.ops.interface import Ops
from finback.ops.operands import Matrix, Residual, Step


@dataclass(frozen=True)
class HiddenStates:
    """The activations that cross a stage boundary.

    They have a type of their own, so that an embedding cannot be passed in their place.
    """

    values: Tensor  # f32 [tokens, hc_mult, hidden_size]


@dataclass(frozen=True)
class Transformer:
    ops: Ops
    rope: Rope
    embedding: Matrix | None
    layers: Sequence[tuple[Layer, LayerCache]]
    head: Head | None
    kv_cache: KVCache  # of all the layers

    def embed(self, tokens: Tensor, hidden: HiddenStates) -> None:
        """Every stream starts as the token's embedding."""
        assert self.embedding is not None
        hidden.values.copy_(self.ops.embed(self.embedding, tokens)[:, None])

    def forward(self, hidden: HiddenStates, step: Step) -> HiddenStates:
        """May overwrite its input."""
        return self.forward_tapped(hidden, step, ())[0]

    def forward_tapped(
        self, hidden: HiddenStates, step: Step, taps: Container[int]
    ) -> tuple[HiddenStates, list[Tensor]]:
        """Also gives the mean of the streams after each layer in `taps`, f32 [T, D]."""
        means: list[Tensor] = []
        if not self.layers:  # a stage of only the head
            return hidden, means
        ops, residual = self.ops, Residual(hidden.values)
        cos_sin = self.rope.cos_sin(step.places[:, 0])
        for after, (layer, state) in enumerate(self.layers, 1):
            layer.routed.prepare(layer.router, step)
            x, residual = ops.hc_pre(residual, layer.attention_input)
            output = attention(ops, x, layer.attention, state, cos_sin[layer.ratio], step)
            residual = replace(residual, outputs=(output[:, None],))

            x, residual = ops.hc_pre(residual, layer.experts_input)
            guess = partial(self._likely_experts, after, residual.hidden, step)
            residual = replace(residual, outputs=mixture_of_experts(ops, x, layer, step, guess))
            if layer.index in taps:  # like a cut between stages, this changes no bits
                residual = Residual(ops.hc_post(residual))
                means.append(residual.hidden.mean(1))
        return HiddenStates(ops.hc_post(residual)), means

    def logits(self, hidden: HiddenStates) -> Tensor:
        """f32 [tokens, vocab]."""
        assert self.head is not None
        x, _ = self.ops.hc_pre(Residual(hidden.values), self.head.input)
        return self.ops.linear(x, self.head.output)

    def _likely_experts(self, place: int, hidden: Tensor, step: Step) -> Tensor:
        """What a layer would choose for the first row, if the streams came to it unchanged."""
        ops, (layer, _) = self.ops, self.layers[place]
        x, _ = ops.hc_pre(Residual(hidden[:1]), layer.experts_input)
        return ops.route(ops.linear(x, layer.scores), layer.router, step.tokens[:1]).experts


def mixture_of_experts(
    ops: Ops, x: Tensor, layer: Layer, step: Step, guess: ExpertPredictor
) -> tuple[Tensor, Tensor]:
    def routed() -> Tensor:
        routing = ops.route(ops.linear(x, layer.scores), layer.router, step.tokens)
        return layer.routed.apply(ops, x, routing, step, guess)

    return ops.fork_join(routed, lambda: ops.moe(x, layer.shared, None))
