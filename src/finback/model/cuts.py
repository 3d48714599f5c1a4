"""What crosses a cut between two layers, for each token. Imports no torch.

It is always one f32 tensor, so that lanes and links need not know the architecture. In V4 that is
the mHC copies. In V4.1 a token's row has the copies, then the weights that the next sub-layer mixes
them by, and then the bits of whatever earlier layers made for later ones.
"""

import math
from typing import NamedTuple

from finback.core.config import V4, Config
from finback.ops.kv_format import compressed_kv_bytes, index_key_bytes


class Carried(NamedTuple):
    """The 32-bit words of each part of a token's row, at a cut inside V4.1. A part may have 0."""

    copies: int
    pre: int
    kv: int  # the compressed KV entry that the token completed, which the later stage keeps too
    key: int  # that entry's indexer key
    top_k: int
    candidates: int


def carried(config: Config, layer: int, *, roundings: bool = True) -> Carried | None:
    """The parts that cross the cut before `layer`, unless only hidden states do."""
    if config.sharing is None or layer in (0, config.layers):
        return None
    spec = config.layer(layer)
    borrows = spec.kv_from not in (None, layer)
    confined = any(
        config.layer(later).candidates_from is not None
        for later in config.sharing.index_sources
        if later >= layer
    )
    picked = borrows and spec.kv_from == config.sharing.kv_sources[-1]
    return Carried(
        copies=config.hc_mult * config.hidden_size,
        pre=config.hc_mult,
        kv=sum(compressed_kv_bytes(config, roundings)) // 4 if borrows else 0,
        key=sum(index_key_bytes(config, roundings)) // 4 if borrows else 0,
        top_k=config.index_top_k if spec.top_k_from not in (None, layer) else 0,
        candidates=config.sharing.candidate_blocks if picked and confined else 0,
    )


def token_shape(config: Config, layer: int, *, roundings: bool = True) -> tuple[int, ...]:
    """The shape of one token's `HiddenStates` before `layer`, or with `config.layers` the head."""
    if parts := carried(config, layer, roundings=roundings):
        return (sum(parts),)
    if config.architecture == V4 or layer == 0:
        return config.hc_mult, config.hidden_size
    return (config.hidden_size,)  # V4.1's head takes the copies already mixed


def cut_bytes(config: Config, layer: int) -> int:
    """The size of what a token takes across the cut before `layer`."""
    return 4 * math.prod(token_shape(config, layer))


def exact_words(config: Config, layer: int, *, roundings: bool = True) -> int:
    """How many words at the end of a token's row are no hidden state, and must not be rounded."""
    parts = carried(config, layer, roundings=roundings)
    return sum(parts) - parts.copies if parts else 0
