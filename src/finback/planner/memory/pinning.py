"""How much host memory each hybrid stage may pin."""

from collections.abc import Sequence
from dataclasses import replace

from finback.core.placement import StagePlacement
from finback.hardware.devices import Hardware
from finback.planner.memory.budgets import GPU_OVERHEAD, host_budget, process_bytes
from finback.planner.options import Options
from finback.weights.checkpoint import Checkpoint


def routed_bytes(checkpoint: Checkpoint, layers: range) -> int:
    return sum(tensor.nbytes for layer in layers for tensor in checkpoint.routed_experts(layer))


def pinnable_bytes(checkpoint: Checkpoint, stages: Sequence[StagePlacement]) -> int:
    """Hot experts are pinned too, since any of them may turn cold."""
    return sum(routed_bytes(checkpoint, stage.layers) for stage in stages if stage.hybrid)


def host_room(stages: Sequence[StagePlacement], hardware: Hardware, options: Options) -> int:
    """What the host's budget leaves for experts, after a prefix cache of a size that was named."""
    taken = host_taken(stages, hardware, options) + (options.cache_limit or 0)
    return max(host_budget(hardware, options, pinning=True) - taken, 0)


def host_taken(stages: Sequence[StagePlacement], hardware: Hardware, options: Options) -> int:
    """By the stages and the process, before anything is pinned."""
    devices = {stage.device for stage in stages}
    unified = devices & {gpu.device for gpu in hardware.gpus if gpu.unified}
    taken = sum(stage.bytes for stage in stages if stage.device in {"cpu", *unified})
    process = process_bytes(options, drives_gpus=devices != {"cpu"})
    return taken + process + GPU_OVERHEAD * len(unified)


def with_pinning(
    checkpoint: Checkpoint, stages: Sequence[StagePlacement], room: int, limit: int | None
) -> tuple[StagePlacement, ...]:
    """Give out whole layers, in order, within the host's `room` and the user's `limit`."""
    if limit is not None:
        room = min(room, limit)
    elif pinnable_bytes(checkpoint, stages) > room:
        room //= 2  # the other layers are read from the file, and need the rest as page cache
    result = []
    for stage in stages:
        pinned = 0
        for layer in stage.layers if stage.hybrid else ():
            if pinned + (size := routed_bytes(checkpoint, range(layer, layer + 1))) > room:
                break
            pinned += size
        room -= pinned
        result.append(replace(stage, pinned_bytes=pinned))
    return tuple(result)
