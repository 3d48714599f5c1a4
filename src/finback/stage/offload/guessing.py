"""How often a guess at a layer's experts must be right, to repay fetching it on this machine.

A guess crosses the bus while the GPU computes. A right one saves that overlap, and a wrong one
costs whatever part of its crossing outlasts the computing.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from finback.core.units import MIB
from finback.ops.triton.residency import fetch
from finback.stage.offload.layer import CachedExperts, Unpinned
from finback.weights.checkpoint import Checkpoint

LAUNCH_SECONDS = 50e-6  # of a layer's computing that is not the reading of its weights
MARGIN = 0.1


def min_trust(checkpoint: Checkpoint, layer: int, cached: CachedExperts, spare: Tensor) -> float:
    """Times one fetch into the layer's staging area, and one pass over `spare`."""
    config, spare, crossing = checkpoint.config, spare[: 1024 * MIB], crossing_seconds(cached)
    tensors = checkpoint.require(range(layer, layer + 1), embedding=False, head=False)
    unused = (config.experts - config.experts_used) * checkpoint.expert_bytes(layer)
    read = sum(tensor.nbytes for tensor in tensors) - unused
    computing = LAUNCH_SECONDS + read / len(spare) * _device_seconds(spare.zero_)
    return min(max(1 - computing / crossing, 0) + MARGIN, 1 - MARGIN / 2)


def crossing_seconds(cached: CachedExperts) -> float:
    """For one pinned expert. Overwrites a staging slot."""
    source, device = cached.source, cached.launch.device
    assert not isinstance(source, Unpinned)
    one_move = torch.tensor([1, 0, cached.staging], dtype=torch.int32, device=device)
    return _device_seconds(lambda: fetch(cached.launch, source, cached.pool, one_move))


def _device_seconds(work: Callable[[], object], repeats: int = 4) -> float:
    begun, ended = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    work()
    begun.record()
    for _ in range(repeats):
        work()
    ended.record()
    ended.synchronize()
    return float(begun.elapsed_time(ended)) / 1000 / repeats
