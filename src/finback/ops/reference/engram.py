"""Engram: hashes of the last few tokens choose rows of a table, which a gate adds to the copies.

Neither op reads a value on the host, so a CUDA graph can capture both.
"""

import math

import torch
from torch import Tensor

from finback.core.config import Config
from finback.ops.operands import PADDING_END, NgramHash, Recent, Step
from finback.ops.reference.vectors import rms_norm

GATE_FLOOR = 1e-6  # under the gate's square root


def engram_rows(tokens: Recent, ngram_hash: NgramHash, step: Step) -> Tensor:
    """The row that each token reads in each column of a table, as i32 [T, columns].

        h_n = t_0 m_0 xor ... xor t_(n-1) m_(n-1),  row = h_n mod prime + offset

    t_k is the class of the token k positions back. Each n from 2 up has an equal share of the
    columns. The products need 63 bits. A padding token hashes as if every class were `pad_class`.
    """
    positions, slots, starts, ends = step.places.long()[:, :, None].unbind(1)
    back = torch.arange(len(ngram_hash.multipliers), device=positions.device)
    wanted = positions - back  # [T, the longest n]
    rows = torch.arange(len(positions), device=positions.device)[:, None]
    fresh = tokens.fresh[(rows - back).clamp(min=0), 0]
    earlier = tokens.ring[slots, wanted % tokens.ring.shape[1], 0]
    real = (wanted >= 0) & (ends != PADDING_END)
    ids = torch.where(real, torch.where(wanted >= starts, fresh, earlier), 0).long()
    # A step whose inputs were lost runs all the same, on whatever its rings hold.
    classes = ngram_hash.token_map[ids.clamp(0, len(ngram_hash.token_map) - 1)]
    terms = torch.where(real, classes, ngram_hash.pad_class) * ngram_hash.multipliers

    hashes = [terms[:, 0]]
    for term in terms.unbind(1)[1:]:
        hashes.append(hashes[-1] ^ term)
    by_length = torch.stack(hashes[1:], dim=1)[..., None]
    within = by_length % ngram_hash.primes.view(by_length.shape[1], -1)
    return (within.flatten(1) + ngram_hash.offsets).int()


def engram_gate(config: Config, hidden: Tensor, kv: Tensor, gain: Tensor) -> Tensor:
    """Adds a token's value to each copy of its hidden state, as far as that copy's key matches it.

    d = Σ N(X[i]) * gain[i] * N(k_i) / √D,  X[i] += sigmoid(sign(d) * √|d|) * v
    """
    keys, value = kv.unflatten(1, (-1, config.hidden_size)).split([config.hc_mult, 1], dim=1)
    products = rms_norm(hidden, config.norm_eps) * gain * rms_norm(keys, config.norm_eps)
    match = products.sum(2, keepdim=True) / math.sqrt(config.hidden_size)
    root = match.abs().clamp(min=GATE_FLOOR).sqrt()
    gated: Tensor = torch.sigmoid(torch.where(match < 0, -root, root)) * value
    return hidden + gated
