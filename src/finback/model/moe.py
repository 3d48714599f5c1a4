"""One mixture-of-experts (MoE) sub-layer, and the prediction that expert offload prefetches by."""

from dataclasses import replace
from functools import partial

from torch import Tensor

from finback.model.weights import ExpertPredictor, Layer
from finback.ops.interface import Ops
from finback.ops.operands import Residual, Routing, Step


def mixture_of_experts(
    ops: Ops, x: Tensor, layer: Layer, step: Step, predict: ExpertPredictor
) -> tuple[Tensor, Tensor]:
    """The weighted outputs of the routed experts and of the shared one, for `hc_post` to sum.

    Input [T, D] -> [T, experts_used, D] as `Ops.moe` gives it, and f32 [T, 1, D]. In a tensor
    split, a rank gives its part of each, and both as f32 [T, 1, D].
    """
    shared = partial(ops.moe, x, layer.shared, None)

    def routed(routing: Routing) -> Tensor:
        return layer.routed.apply(ops, x, replace(routing, places=step.places), step, predict)

    if len(x) == 1:  # Its routed experts are too brief to hide the shared one, so that starts now.
        return ops.fork_join(lambda: routed(route(ops, x, layer, step.tokens)), shared)
    # Routing comes first, since its few loads would queue behind the shared expert's weights.
    return ops.fork_join(partial(routed, route(ops, x, layer, step.tokens)), shared)


def route(ops: Ops, x: Tensor, layer: Layer, tokens: Tensor) -> Routing:
    """Each token's experts and their weights, from the router's logits f32 [T, experts]."""
    return ops.route(ops.linear(x, layer.router_gate), layer.router, tokens)


def predict_experts(ops: Ops, settled: Residual, layer: Layer, step: Step) -> Tensor:
    """The experts that `layer` would give the first token, if `settled` reached it unchanged."""
    pre = None if settled.pre is None else settled.pre[:1]
    x, _ = ops.hc_pre(Residual(settled.hidden[:1], pre=pre), layer.hc_ffn)
    return route(ops, x, layer, step.tokens[:1]).experts
