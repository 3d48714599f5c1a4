"""The memory that a model runner takes for its CUDA graphs and its page table. Imports no torch."""

from finback.core.batch import MAX_GRAPH_TOKENS, pages_for
from finback.core.placement import Capacity
from finback.core.units import MIB

GRAPH_SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 32, 48, MAX_GRAPH_TOKENS)
"""The numbers of tokens for which a CUDA graph is captured. A step is padded up to the next."""

# This also covers cuBLAS, torch's own kernels, and the holes that loading leaves in torch's blocks.
GRAPH_BYTES = len(GRAPH_SIZES) * 40 * MIB


def page_table_bytes(capacity: Capacity) -> int:
    return 4 * capacity.slots * pages_for(capacity.ctx)
