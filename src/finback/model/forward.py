"""The forward pass of a range of layers: attention, then MoE, each inside a hyper-connection.

This is V4's. V4.1's is in `v41/forward.py`, and shares all that does not differ.

Nothing here reads a device value on the host, so a stage can capture it in a CUDA graph.
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from finback.core.pausable import Pausable, finish
from finback.model.attention import attention
from finback.model.kv_cache import KVCache, LayerCache
from finback.model.mhc import Mhc, Sublayer
from finback.model.moe import mixture_of_experts, predict_experts
from finback.model.ranks import ALONE, Ranks
from finback.model.rope import Rope
from finback.model.weights import Head, Layer
from finback.ops.interface import Ops
from finback.ops.operands import HyperConnection, Matrix, Residual, Step


@dataclass(frozen=True)
class HiddenStates:
    """The activations that cross a stage boundary.

    They have a type of their own, so that an embedding cannot be passed in their place.
    """

    values: Tensor  # f32 [tokens, *cuts.token_shape], which in V4 is [tokens, hc_mult, hidden_size]


@dataclass(frozen=True)
class Transformer:
    """The part of the model that one stage holds: consecutive layers, and perhaps either end."""

    ops: Ops
    rope: Rope
    embedding: Matrix | None
    layers: Sequence[tuple[Layer, LayerCache]]
    head: Head | None
    kv_cache: KVCache  # owns the tensors that each `LayerCache` views
    ranks: Ranks = ALONE  # in a tensor split, these hold the other shards of the weights

    def embed(self, tokens: Tensor, hidden: HiddenStates) -> None:
        """Fill every mHC copy in `hidden` with its token's embedding."""
        assert self.embedding is not None
        hidden.values.copy_(self.ops.embed(self.embedding, tokens)[:, None])

    def forward(self, hidden: HiddenStates, step: Step) -> HiddenStates:
        """Run the layers on a step's hidden states, which may be overwritten."""
        return finish(self.forward_by_layer(hidden, step, ()))[0]

    def forward_by_layer(
        self, hidden: HiddenStates, step: Step, taps: Container[int]
    ) -> Pausable[tuple[HiddenStates, list[Tensor]]]:
        """Run `forward` with a pause after each layer.

        It also returns the mean mHC copy, f32 [T, D], after each layer in `taps`.
        """
        tapped: list[Tensor] = []
        if not self.layers:  # The stage has only the head.
            return hidden, tapped
        ops, mhc = self.ops, Mhc(self.ops, self.ranks, Residual(hidden.values))
        cos_sin = self.rope.cos_sin(step.places[:, 0])
        for layer, cache in self.layers:
            layer.routed.prepare(layer.router, step)

            angles = cos_sin[layer.spec.attention.ratio]
            attend = partial(
                attention, ops, weights=layer.attention, cache=cache, cos_sin=angles, step=step
            )
            mhc.through(layer.hc_attn, attend)
            mhc.through(layer.hc_ffn, self._experts(layer, mhc, step))
            if layer.index in taps:
                tapped.append(mhc.settle().mean(1))
            yield
        return HiddenStates(mhc.settle()), tapped

    def logits(self, hidden: HiddenStates) -> Tensor:
        """The head's logits for the last layer's hidden states, as f32 [tokens, vocab]."""
        assert self.head is not None
        assert isinstance(self.head.norm, HyperConnection)
        x, _ = self.ops.hc_pre(Residual(hidden.values), self.head.norm)
        return self.ranks.all_gather(self.ops.linear(x, self.head.output))

    def specified(self, hidden: HiddenStates) -> Tensor:
        """The columns of `forward`'s result that are the same on every run."""
        return hidden.values

    def _experts(self, layer: Layer, mhc: Mhc, step: Step) -> Sublayer:
        """A layer's MoE, with a predictor for the next layer's that only expert offload calls."""

        def predict() -> Tensor:
            first, _ = self.layers[0]
            following, _ = self.layers[layer.index + 1 - first.index]
            return predict_experts(self.ops, mhc.residual, following, step)

        return partial(mixture_of_experts, self.ops, layer=layer, step=step, predict=predict)
