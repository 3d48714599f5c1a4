"""Hyper-connections: how a sub-layer reads the residual streams and writes back to them."""

import torch
from torch import Tensor

from finback.core.config import Config
from finback.ops.operands import HyperConnection, Residual
from finback.ops.reference.vectors import rms_norm


def hc_post(residual: Residual) -> Tensor:
    if residual.mixing is None:
        return residual.hidden
    post, comb = residual.mixing[:, 0], residual.mixing[:, 1:]
    output = torch.cat(residual.outputs, dim=1).sum(1, keepdim=True)
    return post[..., None] * output + comb.mT @ residual.hidden


def hc_pre(config: Config, residual: Residual, hc: HyperConnection) -> tuple[Tensor, Residual]:
    hidden, count = hc_post(residual), config.hc_mult
    mixes = rms_norm(hidden.flatten(1), config.norm_eps) @ hc.fn.float().T

    def logits(part: int, columns: slice) -> Tensor:
        return hc.scale[part] * mixes[:, columns] + hc.base[columns]

    pre = torch.sigmoid(logits(0, slice(count))) + config.hc_eps
    x = hc.gain * rms_norm((pre[..., None] * hidden).sum(1), config.norm_eps)
    if len(hc.base) == count:
        return x, Residual(hidden)
    post = 2 * torch.sigmoid(logits(1, slice(count, 2 * count)))
    comb = sinkhorn(config, logits(2, slice(2 * count, None)).view(-1, count, count))
    return x, Residual(hidden, torch.cat([post[:, None], comb], dim=1))


def sinkhorn(config: Config, logits: Tensor) -> Tensor:
    """Real weights have not converged after the last round, so the count and order matter."""
    comb = logits.softmax(2) + config.hc_eps
    comb = comb / (comb.sum(1, keepdim=True) + config.hc_eps)
    for _ in range(config.sinkhorn_rounds - 1):
        comb = comb / (comb.sum(2, keepdim=True) + config.hc_eps)
        comb = comb / (comb.sum(1, keepdim=True) + config.hc_eps)
    return comb
