"""The forward pass of a range of layers: attention, then MoE, each inside a hyper-connection.

With manifold-constrained hyper-connections (mHC), a token carries `hc_mult` copies of its hidden
state. `hc_pre` mixes them into a sub-layer's input. The sub-layer's output is left in the
`Residual`, and the next `hc_pre`, or a last `hc_post`, mixes it back into the copies, by weights
that `hc_mixing` finds while the sub-layer runs.

Nothing here reads a device value on the host, so a stage can capture it in a CUDA graph.
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from finback.core.pausable import Pausable, finish
from finback.model.attention import attention
from finback.model.kv_cache import KVCache, LayerCache
from finback.model.moe import mixture_of_experts, predict_experts
from finback.model.ranks import ALONE, Ranks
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
        ops, residual = self.ops, Residual(hidden.values)
        cos_sin = self.rope.cos_sin(step.places[:, 0])
        # The body is no function, whose caller would keep the last layer's outputs alive.
        for layer, cache in self.layers:
            layer.routed.prepare(layer.router, step)

            x, residual = ops.hc_pre(residual, layer.hc_attn)
            angles = cos_sin[layer.spec.attention.ratio]
            y, residual = ops.fork_join(
                partial(attention, ops, x, layer.attention, cache, angles, step),
                partial(ops.hc_mixing, residual, layer.hc_attn),
            )
            residual = replace(residual, outputs=self.ranks.all_reduce(ops, (y[:, None],)))

            x, residual = ops.hc_pre(residual, layer.hc_ffn)
            predict = self._next_layers_experts(layer, residual.hidden, step)
            outputs, residual = ops.fork_join(
                partial(mixture_of_experts, ops, x, layer, step, predict),
                partial(ops.hc_mixing, residual, layer.hc_ffn),
            )
            residual = replace(residual, outputs=self.ranks.all_reduce(ops, outputs))
            del outputs  # They would outlive the next layer's attention.

            if layer.index in taps:  # Like a cut between stages, this changes no bits.
                residual = Residual(ops.hc_post(residual))
                tapped.append(residual.hidden.mean(1))
            yield
        return HiddenStates(ops.hc_post(residual)), tapped

    def logits(self, hidden: HiddenStates) -> Tensor:
        """The head's logits for the last layer's hidden states, as f32 [tokens, vocab]."""
        assert self.head is not None
        x, _ = self.ops.hc_pre(Residual(hidden.values), self.head.hc)
        return self.ranks.all_gather(self.ops.linear(x, self.head.output))

    def _next_layers_experts(self, layer: Layer, hidden: Tensor, step: Step) -> ExpertPredictor:
        """A predictor for the layer after `layer`. It runs only if expert offload calls it."""

        def predict() -> Tensor:
            first, _ = self.layers[0]
            following, _ = self.layers[layer.index + 1 - first.index]
            return predict_experts(self.ops, hidden, following, step)

        return predict
