"""Decides how much host memory each stage may pin for its offloaded experts."""

import math
from collections.abc import Sequence
from dataclasses import replace

from finback.core.placement import StagePlacement
from finback.hardware.devices import Hardware
from finback.planner.memory.budgets import GPU_OVERHEAD, host_budget, process_bytes
from finback.planner.options import Options
from finback.stage.offload.footprint import hot_experts
from finback.weights.checkpoint import Checkpoint
from finback.weights.schema import EMBEDDING


def routed_bytes(checkpoint: Checkpoint, layers: range) -> int:
    """Return the size of all routed experts in these layers."""
    return sum(tensor.nbytes for layer in layers for tensor in checkpoint.routed_experts(layer))


def pinnable_bytes(checkpoint: Checkpoint, stages: Sequence[StagePlacement]) -> int:
    """Return the bytes that hybrid stages would pin: hot experts too, since any may become cold."""
    return sum(routed_bytes(checkpoint, stage.layers) for stage in stages if stage.hybrid)


def host_room(
    checkpoint: Checkpoint, stages: Sequence[StagePlacement], hardware: Hardware, options: Options
) -> int:
    """Return the host RAM left for pinned experts, after any prefix cache that `--kv-ram` sized."""
    taken = host_taken(checkpoint, stages, hardware, options) + (options.cache_limit or 0)
    return max(host_budget(hardware, options, pinning=True) - taken, 0)


def host_taken(
    checkpoint: Checkpoint, stages: Sequence[StagePlacement], hardware: Hardware, options: Options
) -> int:
    """Return the host RAM that the stages and the process take before any expert is pinned."""
    devices = {stage.device for stage in stages}
    unified = devices & {gpu.device for gpu in hardware.gpus if gpu.unified}
    taken = sum(stage.bytes for stage in stages if stage.device in {"cpu", *unified})
    if any(stage.host_embedding for stage in stages):
        taken += checkpoint.tensors[EMBEDDING].nbytes
    process = process_bytes(options, drives_gpus=devices != {"cpu"})
    return taken + process + GPU_OVERHEAD * len(unified)


def with_pinning(
    checkpoint: Checkpoint, stages: Sequence[StagePlacement], room: int, limit: int | None
) -> tuple[StagePlacement, ...]:
    """Set each stage's `pinned_bytes`: whole layers, in order, within `room` and `limit`."""
    if limit is not None:
        room = min(room, limit)
    elif pinnable_bytes(checkpoint, stages) > room:
        room //= 2  # the other layers are read from the file, and need the rest as page cache
    result = []
    for stage in stages:
        pinned, unpinned = 0, 0
        for layer in stage.layers if stage.hybrid else ():
            size = routed_bytes(checkpoint, range(layer, layer + 1))
            if pinned + size > room:
                unpinned = stage.layers.stop - layer
                break
            pinned += size
        room -= pinned
        result.append(replace(stage, pinned_bytes=pinned, unpinned_layers=unpinned))
    return tuple(result)


def with_disk_experts(
    checkpoint: Checkpoint,
    stages: Sequence[StagePlacement],
    hardware: Hardware,
    options: Options,
    cache_bytes: int,
) -> tuple[StagePlacement, ...]:
    """Set each stage's `disk_experts`: the cold ones in neither pinned RAM nor the page cache.

    The page cache gets the RAM that the plan leaves, whatever `--host-ram` says.
    """
    unpinned = [_unpinned_cold(checkpoint, stage) for stage in stages]
    wanted = sum(size for _, size in unpinned)
    if hardware.model_in_ram or not wanted:
        return tuple(stages)
    taken = host_taken(checkpoint, stages, hardware, options) + sum(
        stage.pinned_bytes for stage in stages
    )
    room = host_budget(hardware, replace(options, host_ram=None)) - taken - cache_bytes
    lacking = min(max(1 - room / wanted, 0), 1)
    return tuple(
        replace(stage, disk_experts=math.ceil(count * lacking))
        for stage, (count, _) in zip(stages, unpinned, strict=True)
    )


def _unpinned_cold(checkpoint: Checkpoint, stage: StagePlacement) -> tuple[int, int]:
    """Return the number and the size of the cold experts in the layers that are not pinned."""
    config, first = checkpoint.config, len(stage.layers) - stage.unpinned_layers
    hot_counts = hot_experts(config, stage.layers, stage.cold_experts)
    pairs = zip(stage.layers[first:], hot_counts[first:], strict=True)
    cold = {layer: config.layer(layer).experts - hot for layer, hot in pairs}
    return sum(cold.values()), sum(n * checkpoint.expert_bytes(layer) for layer, n in cold.items())
