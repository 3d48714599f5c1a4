"""The memory that the GPU kernels take in a step. Imports neither torch nor Triton."""

from finback.core.config import Config
from finback.core.placement import Capacity
from finback.core.units import MIB

INDEX_SCORE_BYTES = 256 * MIB  # a long context is scored for a slab of tokens at a time


def scratch_bytes(config: Config, capacity: Capacity, activations: int) -> int:
    """Returns an upper estimate of the largest step's scratch, given its activations' bytes."""
    index_scores = min(capacity.chunk * capacity.ctx, INDEX_SCORE_BYTES)
    if config.sharing:  # each token has an entry, and picking candidates takes lists of its own
        index_scores = min(5 * capacity.chunk * capacity.ctx, INDEX_SCORE_BYTES)
        index_scores += 8 * capacity.chunk * config.sharing.candidate_blocks
    logits = 4 * config.vocab * max(256, 3 * capacity.slots)
    return activations + index_scores + logits
