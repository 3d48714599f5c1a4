"""Routing, and the clamped SwiGLU experts."""

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from finback.core.config import Config
from finback.ops.operands import Experts, Router, Routing
from finback.ops.reference.blocks import Decoder


def route(config: Config, logits: Tensor, router: Router, tokens: Tensor) -> Routing:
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


def moe(decoder: Decoder, x: Tensor, experts: Experts, routing: Routing | None) -> Tensor:
    def expert(index: int, rows: Tensor) -> Tensor:
        gate = decoder.multiply(rows, experts.gate, index).clamp(max=experts.limit)
        up = decoder.multiply(rows, experts.up, index).clamp(-experts.limit, experts.limit)
        return decoder.multiply(silu(gate) * up, experts.down, index)

    if routing is None:
        return expert(0, x)[:, None]
    outputs = x.new_empty(*routing.experts.shape, x.shape[1])
    for index in sorted(set(routing.experts.flatten().tolist())):
        rows, choices = torch.where(routing.experts == index)
        outputs[rows, choices] = expert(index, x[rows])
    return routing.weights[..., None] * outputs
