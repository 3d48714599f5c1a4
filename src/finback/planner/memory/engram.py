"""Decides whether Engram's tables are held in RAM, or else how large a cache of their rows is.

Experts come first, since a token reads a hundred thousand times more of them. The tables are held
only whole: their rows are read by hash, so a part would spare few steps a wait for the disk.
"""

from collections.abc import Sequence
from dataclasses import replace

from finback.core.placement import Placement, StagePlacement
from finback.core.units import GIB, MIB, format_bytes
from finback.hardware.devices import Hardware
from finback.planner.memory.budgets import host_budget
from finback.planner.memory.pinning import host_taken
from finback.planner.options import Options
from finback.stage.footprint import StageFootprint
from finback.weights.checkpoint import Checkpoint

TABLES_SHARE = 3 / 4  # of the spare RAM, at most; the prefix cache wants the rest
CACHE_SHARE = 1 / 8
MIN_CACHE_BYTES, MAX_CACHE_BYTES = MIB, 4 * GIB  # the most holds the rows of 300,000 new tokens


def with_engram_memory(
    checkpoint: Checkpoint, placement: Placement, hardware: Hardware, options: Options
) -> Placement:
    """Give each stage that reads a table its `engram_bytes`, and say so in the reason."""
    stages = placement.stages
    sizes = [table_bytes(checkpoint, stage) for stage in stages]
    # Each rank of a tensor split reads the rows for itself.
    wanted = sum(size * len(stage.devices) for size, stage in zip(sizes, stages, strict=True))
    if not wanted:
        return placement
    spare = _spare_bytes(checkpoint, stages, hardware, options)
    pinned = sum(stage.pinned_bytes for stage in stages)
    may_pin = options.pinned_limit is None or pinned + wanted <= options.pinned_limit
    on_cpu = all(stage.device == "cpu" for stage in stages)
    if wanted <= TABLES_SHARE * spare and (may_pin or on_cpu):
        held, where = wanted, "are in RAM"
    else:
        cache = min(max(int(CACHE_SHARE * spare), MIN_CACHE_BYTES), MAX_CACHE_BYTES)
        held = min(cache, wanted // 2)
        where = f"stay on the disk, behind a cache of {format_bytes(held)}"
    return replace(
        placement,
        stages=tuple(
            replace(stage, engram_bytes=-(-size * held // wanted))
            for size, stage in zip(sizes, stages, strict=True)
        ),
        reason=f"{placement.reason} Engram's tables, of {format_bytes(sum(sizes))}, {where}.",
    )


def table_bytes(checkpoint: Checkpoint, stage: StagePlacement) -> int:
    """Return the size of the Engram tables that a stage reads."""
    return sum(table.nbytes for table in checkpoint.require_tables(stage.layers))


def _spare_bytes(
    checkpoint: Checkpoint, stages: Sequence[StagePlacement], hardware: Hardware, options: Options
) -> int:
    """Return the RAM that the experts leave, be they pinned, mapped or in the page cache."""
    if any(stage.disk_experts and not stage.direct_reads for stage in stages):
        return 0
    pinned = sum(stage.pinned_bytes for stage in stages)
    mapped = sum(StageFootprint.of(checkpoint, s).weights() for s in stages if s.device == "cpu")
    beside = host_budget(hardware, options, pinning=True) - pinned - mapped
    taken = host_taken(checkpoint, stages, hardware, options) + (options.cache_limit or 0)
    return min(beside, host_budget(hardware, options)) - taken
