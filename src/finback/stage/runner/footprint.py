"""The memory that a model runner takes for its CUDA graphs and its tables. Imports no torch."""

from finback.core.batch import MAX_DRAFTS, MAX_GRAPH_TOKENS, pages_for
from finback.core.placement import Capacity
from finback.core.units import MIB

GRAPH_SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 32, 48, MAX_GRAPH_TOKENS)
"""The numbers of tokens for which a CUDA graph is captured. A step is padded up to the next."""

FEW_TOKENS = 8  # a stage that offloads most experts captures no larger step

# This also covers cuBLAS, torch's own kernels, and the holes that loading leaves in torch's blocks.
BYTES_A_GRAPH = 40 * MIB
GRAPH_BYTES = len(GRAPH_SIZES) * BYTES_A_GRAPH

PROMPT_GRAPH_SIZES = (96, 128, 192, 256, 384, 512, 640, 768, 896, 1024)
"""The sizes of short prompts' graphs. Beyond the last, computing takes longer than launching."""

PROMPT_GRAPH_SAMPLES = 8  # the most in such a step; its head computes so many rows every time
PROMPT_GRAPH_SNAPSHOTS = 4  # the most that such a graph takes inside its spans

OUTCOME_COLUMNS = 2 + MAX_DRAFTS  # see `outcomes.py`


def prompt_graph_sizes(chunk: int) -> list[int]:
    """The sizes of the short prompts' graphs, none of which is larger than a chunk."""
    return sorted({min(size, chunk) for size in PROMPT_GRAPH_SIZES if chunk > MAX_GRAPH_TOKENS})


def slot_table_bytes(capacity: Capacity) -> int:
    """The page table and the outcomes, which have a row for each slot."""
    return 4 * capacity.slots * (pages_for(capacity.ctx) + OUTCOME_COLUMNS)
