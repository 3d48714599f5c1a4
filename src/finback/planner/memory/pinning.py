"""Decides how much host memory each stage pins for its offloaded experts, and what the disk keeps.

| RAM has room for | It pins | The others are |
|---|---|---|
| Every expert | Them all | |
| All that may be cold or lent | Those, and more with half of what is left | Anchored on the GPU |
| Fewer | All that it can | Anchored, or read directly from the disk |
| More than `--pinned-ram` | Up to that | Read through the page cache |
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from finback.core.placement import Capacity, StagePlacement
from finback.core.units import GIB
from finback.hardware.devices import Hardware
from finback.planner.memory.budgets import GPU_OVERHEAD, host_budget, process_bytes
from finback.planner.options import Options
from finback.stage.footprint import StageFootprint
from finback.stage.offload.footprint import CacheLayout, offloaded_layers
from finback.stage.offload.tiers import divide, least_pinned_bytes
from finback.weights.checkpoint import Checkpoint
from finback.weights.schema import EMBEDDING

KEPT_UNPINNED = 2 * GIB  # for the prefix cache and the system, or a quarter of the room if less
MIN_PAGE_CACHE = 1 / 4  # of the experts that are not pinned, for it to be worth reading through


def routed_bytes(checkpoint: Checkpoint, layers: range) -> int:
    """Return the size of all routed experts in these layers."""
    return sum(tensor.nbytes for layer in layers for tensor in checkpoint.routed_experts(layer))


def pinnable_bytes(checkpoint: Checkpoint, stages: Sequence[StagePlacement]) -> int:
    """Return the bytes that hybrid stages would pin: hot experts too, since any may become cold."""
    return sum(
        layer.experts * layer.expert_bytes
        for stage in stages
        for layer in offloaded_layers(checkpoint, stage.layers, stage.cold_experts)
    )


def host_room(
    checkpoint: Checkpoint, stages: Sequence[StagePlacement], hardware: Hardware, options: Options
) -> int:
    """Return the host RAM left for pinned experts, after any prefix cache that `--kv-ram` sized."""
    taken = host_taken(checkpoint, stages, hardware, options) + (options.cache_limit or 0)
    room = host_budget(hardware, options, pinning=True) - taken
    fits = min(room, options.pinned_limit or room) >= pinnable_bytes(checkpoint, stages)
    if not fits:  # parts of layers are pinned as copies
        room = host_budget(hardware, options) - taken
    return max(room, 0)


def host_taken(
    checkpoint: Checkpoint, stages: Sequence[StagePlacement], hardware: Hardware, options: Options
) -> int:
    """Return the host RAM that the stages and the process take before any expert is pinned."""
    devices = {stage.device for stage in stages}
    unified = devices & {gpu.device for gpu in hardware.gpus if gpu.unified}
    taken = sum(s.bytes * len(s.devices) for s in stages if s.device in {"cpu", *unified})
    if any(stage.host_embedding for stage in stages):
        taken += checkpoint.tensors[EMBEDDING].nbytes
    taken += sum(stage.engram_bytes * len(stage.devices) for stage in stages)
    taken += sum(stage.transit_bytes for stage in stages)
    process = process_bytes(options, drives_gpus=devices != {"cpu"})
    processes = 1 + sum(len(stage.followers) for stage in stages)
    return taken + processes * process + GPU_OVERHEAD * len(unified)


def with_pinning(
    checkpoint: Checkpoint,
    stages: Sequence[StagePlacement],
    capacity: Capacity,
    room: int,
    limit: int | None,
) -> tuple[StagePlacement, ...]:
    """Set how each hybrid stage holds its experts on the host, within `room` and `limit`."""
    hybrids = [stage for stage in stages if stage.hybrid]
    wholes = [pinnable_bytes(checkpoint, [stage]) for stage in hybrids]
    if min(room, room if limit is None else limit) >= sum(wholes):
        placed = [replace(s, pinned_bytes=size) for s, size in zip(hybrids, wholes, strict=True)]
    else:
        placed = _pin_by_use(checkpoint, hybrids, capacity, room, limit)
    remaining = iter(placed)
    return tuple(next(remaining) if stage.hybrid else stage for stage in stages)


def _pin_by_use(
    checkpoint: Checkpoint,
    stages: Sequence[StagePlacement],
    capacity: Capacity,
    room: int,
    limit: int | None,
) -> list[StagePlacement]:
    """Share RAM that cannot hold every expert, so that the stages lack equal fractions."""
    allowed = room - min(KEPT_UNPINNED, room // 4)
    allowed = allowed if limit is None else min(allowed, limit)
    needs = [least_pinned_bytes(_layout(checkpoint, stage, capacity)) for stage in stages]
    if sum(needs) > allowed:
        stages = [replace(stage, whole_layer_staging=False) for stage in stages]
        needs = [least_pinned_bytes(_layout(checkpoint, stage, capacity)) for stage in stages]
    if (lacking := sum(needs) - allowed) > 0:
        shares = [allowed * need // sum(needs) for need in needs]
    else:  # more copies let more hot slots follow use, but the prefix cache wants RAM too
        spare = -lacking // 2 if limit is None else -lacking
        wants = [pinnable_bytes(checkpoint, [s]) - n for s, n in zip(stages, needs, strict=True)]
        shares = [n + spare * want // sum(wants) for n, want in zip(needs, wants, strict=True)]
    direct = room - allowed - KEPT_UNPINNED <= MIN_PAGE_CACHE * max(lacking, 0) or lacking <= 0
    return [
        _pinning_up_to(checkpoint, replace(stage, direct_reads=direct), capacity, share)
        for stage, share in zip(stages, shares, strict=True)
    ]


def _pinning_up_to(
    checkpoint: Checkpoint, stage: StagePlacement, capacity: Capacity, allowed: int
) -> StagePlacement:
    """Return the stage with what it pins of `allowed`, and as if no page cache held the rest."""
    layout = _layout(checkpoint, stage, capacity)
    tiers = divide(layout, allowed)
    pairs = list(zip(layout.layers, tiers, strict=True))
    unpinned = sum(min(each.on_disk, layer.experts - layer.hot) for layer, each in pairs)
    # The estimate takes the experts that come through the page cache as so many layers' worth.
    layers = 0 if stage.direct_reads else round(len(stage.layers) * unpinned / stage.cold_experts)
    pinned = sum(each.pinned * layer.expert_bytes for layer, each in pairs)
    return replace(stage, pinned_bytes=pinned, disk_experts=unpinned, unpinned_layers=layers)


def _layout(checkpoint: Checkpoint, stage: StagePlacement, capacity: Capacity) -> CacheLayout:
    return StageFootprint.of(checkpoint, stage).cache_layout(stage.cold_experts, capacity)


def with_page_cache(
    checkpoint: Checkpoint,
    stages: Sequence[StagePlacement],
    hardware: Hardware,
    options: Options,
    cache_bytes: int,
) -> tuple[StagePlacement, ...]:
    """Take the experts that the page cache holds off each stage's `disk_experts`.

    The page cache gets the RAM that the plan leaves, whatever `--host-ram` says.
    """
    if hardware.model_in_ram:
        return tuple(replace(stage, disk_experts=0) for stage in stages)
    buffered = [stage for stage in stages if stage.disk_experts and not stage.direct_reads]
    if not buffered:
        return tuple(stages)
    wanted = sum(
        routed_bytes(checkpoint, s.layers) * s.disk_experts / (s.hot_experts + s.cold_experts)
        for s in buffered
    )
    taken = host_taken(checkpoint, stages, hardware, options) + cache_bytes
    taken += sum(stage.pinned_bytes for stage in stages)
    room = host_budget(hardware, replace(options, host_ram=None)) - taken
    lacking = min(max(1 - room / wanted, 0), 1)
    return tuple(
        replace(s, disk_experts=math.ceil(s.disk_experts * lacking)) if s in buffered else s
        for s in stages
    )
