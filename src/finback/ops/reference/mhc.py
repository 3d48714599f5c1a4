"""Manifold-constrained hyper-connections (mHC), which take the place of the residual connection.

A token's hidden state X is `hc_mult` copies, [hc_mult, D]. A sub-layer F updates it as

    X' = B X + C F(A X)

The paper's A, C and B are `pre`, `post` and the transpose of `comb`, all computed from X. In
V4.1, A is the one that the sub-layer before computed.
"""

import torch
from torch import Tensor

from finback.core.config import Config
from finback.ops.operands import HyperConnection, Residual
from finback.ops.reference.vectors import rms_norm


def hc_post(residual: Residual) -> Tensor:
    """Mixes a sub-layer's output into the hidden states: B X + C F, as f32 [T, hc_mult, D]."""
    if residual.mixing is None:
        return residual.hidden
    post, comb = residual.mixing[:, 0], residual.mixing[:, 1:]
    output = torch.cat(residual.outputs, dim=1).sum(1, keepdim=True)
    return post[..., None] * output + comb.mT @ residual.hidden


def hc_pre(config: Config, residual: Residual, hc: HyperConnection) -> tuple[Tensor, Residual]:
    """Computes a sub-layer's input RMSNorm(A X), f32 [T, D], and the B and C for its `hc_post`.

    `pre` and `post` are [T, hc_mult], and `comb` is [T, hc_mult, hc_mult]. The output head has only
    `pre`, since nothing is written back after it.
    """
    hidden, hc_mult = hc_post(residual), config.hc_mult
    mixes = rms_norm(hidden.flatten(1), config.norm_eps) @ hc.fn.float().T

    def logits(part: int, columns: slice) -> Tensor:
        return hc.scale[part] * mixes[:, columns] + hc.base[columns]

    pre = torch.sigmoid(logits(0, slice(hc_mult))) + config.hc_eps
    used, passed_on = (pre, None) if residual.pre is None else (residual.pre, pre)
    x = hc.gain * rms_norm((used[..., None] * hidden).sum(1), config.norm_eps)
    if len(hc.base) == hc_mult:
        return x, Residual(hidden)
    post = 2 * torch.sigmoid(logits(1, slice(hc_mult, 2 * hc_mult)))
    comb = sinkhorn(config, logits(2, slice(2 * hc_mult, None)).view(-1, hc_mult, hc_mult))
    return x, Residual(hidden, torch.cat([post[:, None], comb], dim=1), pre=passed_on)


def sinkhorn(config: Config, logits: Tensor) -> Tensor:
    """Makes logits [T, hc_mult, hc_mult] nearly doubly stochastic, by Sinkhorn-Knopp iteration.

    Real weights have not converged after the last round, so the count and order of rounds matter.
    """
    comb = logits.softmax(2) + config.hc_eps
    comb = comb / (comb.sum(1, keepdim=True) + config.hc_eps)
    for _ in range(config.sinkhorn_rounds - 1):
        comb = comb / (comb.sum(2, keepdim=True) + config.hc_eps)
        comb = comb / (comb.sum(1, keepdim=True) + config.hc_eps)
    return comb
