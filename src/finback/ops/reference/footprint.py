"""The memory that the reference ops take in a step. Imports no torch."""

from finback.core.config import Config
from finback.core.placement import Capacity
from finback.core.units import MIB

DECODED_BYTES = 256 * MIB  # slabs of weights as f32, and logits


def scratch_bytes(config: Config, capacity: Capacity, activations: int) -> int:
    """An upper estimate of the largest step's scratch. torch keeps a copy of each activation."""
    attention_scores = 192 * config.heads * capacity.ctx  # for each head of a few tokens
    if config.sharing:  # it has four times the entries, and unpacking one takes several copies
        heads = max(config.heads, config.index_heads)
        attention_scores = (768 * heads + 32 * config.head_dim) * capacity.ctx
    return 2 * activations + DECODED_BYTES + attention_scores
