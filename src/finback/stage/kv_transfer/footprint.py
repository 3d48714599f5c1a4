"""The memory that saving and restoring the KV cache takes. Imports no torch."""

from finback.core.batch import PAGE_TOKENS
from finback.core.config import Config
from finback.core.placement import Capacity
from finback.model.kv_layout import SPARE_POSITIONS, counted_layouts
from finback.ops.backend import Backend

STAGING_PIECES = 10  # that `PinnedStaging` holds between a stage and the host


def piece_bytes(config: Config, layers: range, *, roundings: bool) -> int:
    """The size of a *piece*, which is the most that moves at once: a snapshot, or some pages."""
    layouts = counted_layouts(config, layers, roundings=roundings)
    return 2 * sum(count * max(each.snapshot_bytes, each.page_bytes) for each, count in layouts)


def transfer_bytes(config: Config, capacity: Capacity, backend: Backend) -> int:
    """An upper estimate of the pieces on their way, and of the snapshots taken inside a step.

    A step takes one snapshot for each span that is long enough, and one for every page, since
    waiting prompts may part from a span at each. Off a GPU the staging ring counts here too.
    """
    spans = min(capacity.slots, capacity.chunk // (SPARE_POSITIONS + 1))
    snapshots = spans + capacity.chunk // PAGE_TOKENS
    piece = piece_bytes(config, range(config.layers), roundings=not backend.can_skip_roundings)
    moving = 2 if backend.gpu_kernels else 2 + STAGING_PIECES
    return snapshots * piece // 2 + moving * piece
