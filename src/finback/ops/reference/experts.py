"""The MoE layer: its router, and its clamped SwiGLU experts."""

from functools import reduce

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from finback.core.config import Config
from finback.ops.operands import Experts, Held, Matrix, Router, Routing
from finback.ops.reference.blocks import Decoder


def route(config: Config, logits: Tensor, router: Router, tokens: Tensor) -> Routing:
    """Chooses and weighs each token's experts, from the router's logits, f32 [T, experts].

    An expert's score is √softplus(logit). Hash routing looks the experts up by token id; otherwise
    the top-k of score + bias win. The weights are the chosen scores, without the bias, scaled to
    sum to `route_scale`.
    """
    scores = softplus(logits).sqrt()
    if router.table is not None:
        chosen = router.table[tokens.long()].long()
    else:
        assert router.bias is not None
        ranking = (scores + router.bias).argsort(dim=1, descending=True, stable=True)
        chosen = ranking[:, : config.experts_used]
    weights = scores.gather(1, chosen)
    # The tiny term only matters when every chosen score has underflowed.
    weights = config.route_scale * weights / (weights.sum(1, keepdim=True) + 1e-20)
    return Routing(chosen.int(), weights)


def round_to_int8(x: Tensor) -> Tensor:
    """Rounds each 32 values of f32 [..., n] to int8, in steps of their largest magnitude / 127."""
    units = x.unflatten(-1, (-1, 32))
    largest = units.abs().amax(-1, keepdim=True).clamp(min=1e-30)
    # The dividend is a tensor, since torch divides a number through the reciprocal.
    codes = (units * (torch.full_like(largest, 127) / largest)).round()
    return torch.flatten(codes * (largest / 127), -2)


def moe(
    decoder: Decoder, x: Tensor, experts: Experts, routing: Routing | None, *, int8: bool = False
) -> Tensor:
    """Applies each token's experts to x [T, D], and returns their weighted outputs, [T, used, D].

        expert(x) = down(SiLU(min(gate(x), limit)) * clamp(up(x), -limit, limit))

    With no routing, this is the shared expert, whose weight is 1. `hc_post` sums the outputs.
    With `int8`, each product's inputs are rounded, as the kernels for integer weights round them.
    """

    def multiply(inputs: Tensor, matrix: Matrix, index: int) -> Tensor:
        return decoder.multiply(round_to_int8(inputs) if int8 else inputs, matrix, index)

    def expert(index: int, inputs: Tensor) -> Tensor:
        gate = multiply(inputs, experts.gate, index).clamp(max=experts.limit)
        up = multiply(inputs, experts.up, index).clamp(-experts.limit, experts.limit)
        return multiply(silu(gate) * up, experts.down, index)

    if routing is None:
        return expert(0, x)[:, None]
    outputs = x.new_empty(*routing.experts.shape, x.shape[1])
    for index in sorted(set(routing.experts.flatten().tolist())):
        slot = index if experts.slots is None else int(experts.slots[index])
        if slot >= 0:
            tokens, choices = torch.where(routing.experts == index)
            outputs[tokens, choices] = expert(slot, x[tokens])
    return routing.weights[..., None] * outputs


def sum_parts(parts: Tensor, held: Held | None) -> Tensor:
    """Adds [T, parts, D] in order -> [T, 1, D], leaving out any experts that are not `held`."""
    if held:
        present = (held.chosen >= held.experts.start) & (held.chosen < held.experts.stop)
        parts = torch.where(present[..., None], parts, 0)
    total: Tensor = reduce(torch.add, parts.split(1, dim=1))
    return total
