"""Decides how much host RAM the prefix cache gets, out of what the stages leave."""

from collections.abc import Sequence

from finback.core.errors import DeviceError
from finback.core.placement import StagePlacement
from finback.core.units import GIB, format_bytes
from finback.hardware.devices import Hardware
from finback.planner.memory.budgets import host_budget
from finback.planner.memory.pinning import host_taken, pinnable_bytes
from finback.planner.options import Options
from finback.weights.checkpoint import Checkpoint

MAX_DEFAULT_BYTES = 32 * GIB  # about five million tokens of Flash, with their snapshots
MIN_DEFAULT_BYTES = 2 * GIB  # taken even if mapped weights could use it as page cache


def cache_bytes(
    checkpoint: Checkpoint, stages: Sequence[StagePlacement], hardware: Hardware, options: Options
) -> int | None:
    """Return the prefix cache's budget of host RAM, or None if this node has no such cache.

    A worker has none, since the engine's process keeps the saved KV cache of every layer.
    """
    if not (options.prefix_cache and stages[0].embedding):
        return None
    pinned = sum(stage.pinned_bytes for stage in stages)
    unpinned = host_budget(hardware, options, pinning=True) - pinned
    taken = host_taken(checkpoint, stages, hardware, options)
    spare = max(min(unpinned, host_budget(hardware, options)) - taken, 0)
    if (named := options.cache_limit) is not None:
        if named > spare:
            raise DeviceError(
                f"--kv-ram is {format_bytes(named)}, and the model leaves {format_bytes(spare)} of "
                "the host's RAM. Lower it, or raise --host-ram."
            )
        return named
    mapped = 0 if hardware.model_in_ram else _mapped_bytes(checkpoint, stages)
    floor = min(spare // 2, MIN_DEFAULT_BYTES)
    return min(max((spare - mapped) // 2, floor), MAX_DEFAULT_BYTES)


def _mapped_bytes(checkpoint: Checkpoint, stages: Sequence[StagePlacement]) -> int:
    """Return the size of the weights that steps read through the page cache."""
    buffered = [stage for stage in stages if not stage.direct_reads]
    unpinned = pinnable_bytes(checkpoint, buffered) - sum(stage.pinned_bytes for stage in buffered)
    return unpinned + sum(
        tensor.nbytes
        for stage in stages
        if stage.device == "cpu"
        for tensor in checkpoint.require(stage.layers, embedding=stage.embedding, head=stage.head)
    )
