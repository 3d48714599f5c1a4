"""The memory that the CPU's ops take in a step. Imports no torch."""

from finback.core.config import INDEXED_RATIO, Config
from finback.core.placement import Capacity
from finback.core.units import MIB

COMPILER_BYTES = 192 * MIB  # LLVM, once it has compiled the kernels
INDEXED_TOKENS = 64  # The indexer holds the scores of this many tokens at once.


def scratch_bytes(config: Config, capacity: Capacity, activations: int) -> int:
    """An upper estimate of the largest step's scratch. malloc may keep each activation twice."""
    ratio = min(filter(None, config.ratios), default=INDEXED_RATIO)
    index_scores = 4 * INDEXED_TOKENS * capacity.ctx // min(ratio, INDEXED_RATIO)
    logits = 4 * config.vocab * max(256, 4 * capacity.slots)  # a sample takes two more vectors
    return 2 * activations + COMPILER_BYTES + index_scores + logits
