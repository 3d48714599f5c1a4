"""One mixture-of-experts (MoE) sub-layer, and the prediction that expert offload prefetches by."""

from functools import partial

from torch import Tensor

from finback.model.weights import ExpertPredictor, Layer
from finback.ops.interface import Ops
from finback.ops.operands import Residual, Routing, Step


def mixture_of_experts(
    ops: Ops, x: Tensor, layer: Layer, step: Step, predict: ExpertPredictor
) -> tuple[Tensor, Tensor]:
    """The weighted outputs of the routed experts and of the shared one, for `hc_post` to sum.

    Input [T, D] -> f32 [T, experts_used, D] and f32 [T, 1, D].
    """
    return ops.fork_join(
        partial(routed_experts, ops, x, layer, step, predict),
        partial(ops.moe, x, layer.shared, None),
    )


def route(ops: Ops, x: Tensor, layer: Layer, tokens: Tensor) -> Routing:
    """Each token's experts and their weights, from the router's logits f32 [T, experts]."""
    return ops.route(ops.linear(x, layer.router_gate), layer.router, tokens)


def routed_experts(
    ops: Ops, x: Tensor, layer: Layer, step: Step, predict: ExpertPredictor
) -> Tensor:
    """Route each token, and run its experts wherever they live."""
    return layer.routed.apply(ops, x, route(ops, x, layer, step.tokens), step, predict)


def predict_experts(ops: Ops, hidden: Tensor, layer: Layer, step: Step) -> Tensor:
    """The experts that `layer` would give the first token, if `hidden` reached it unchanged."""
    x, _ = ops.hc_pre(Residual(hidden[:1]), layer.hc_ffn)
    return route(ops, x, layer, step.tokens[:1]).experts
