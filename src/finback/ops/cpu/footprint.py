"""The memory that the CPU's ops take in a step. Imports no torch."""

from finback.core.config import Config
from finback.core.placement import Capacity
from finback.core.units import MIB

COMPILER_BYTES = 192 * MIB  # LLVM, once it has compiled the kernels
INDEXED_TOKENS = 64  # whose indexer scores are held at once


def scratch_bytes(config: Config, capacity: Capacity, activations: int) -> int:
    """An upper estimate for the largest step. malloc may keep a freed copy of each activation."""
    index_scores = INDEXED_TOKENS * capacity.ctx  # four bytes for each group of four positions
    logits = 4 * config.vocab * max(256, 4 * capacity.slots)  # a sample takes two more vectors
    return 2 * activations + COMPILER_BYTES + index_scores + logits
