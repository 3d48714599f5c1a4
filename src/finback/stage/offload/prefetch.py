"""Expert prefetch: how often a prediction must be right to repay its fetch on this machine.

A predicted expert crosses the bus while the GPU computes. A right prediction saves that overlap,
and a wrong one costs whatever part of its fetch outlasts the computing.
"""

from functools import partial

import torch
from torch import Tensor

from finback.core.units import MIB
from finback.stage.lane import device_seconds
from finback.stage.offload.layer import CachedExperts
from finback.weights.checkpoint import Checkpoint

LAUNCH_SECONDS = 50e-6  # the part of a layer's computing that is not the reading of its weights
MARGIN = 0.1  # of accuracy, above the point where a prefetch breaks even
MAX_TIMED_BYTES = 1024 * MIB


def min_accuracy(checkpoint: Checkpoint, layer: int, cached: CachedExperts, spare: Tensor) -> float:
    """The share of a layer's predictions that must be right for prefetching to pay.

    It times a fetch into the layer's prefetch slot, and the GPU's memory by zeroing `spare`.
    """
    config, spare = checkpoint.config, spare[:MAX_TIMED_BYTES]
    fetching = fetch_seconds(cached)
    tensors = checkpoint.require(range(layer, layer + 1), embedding=False, head=False)
    unused = (config.layer(layer).experts - config.experts_used) * checkpoint.expert_bytes(layer)
    read = sum(tensor.nbytes for tensor in tensors) - unused
    computing = LAUNCH_SECONDS + read / len(spare) * device_seconds(spare.device, spare.zero_)
    break_even = max(1 - computing / fetching, 0)
    return min(break_even + MARGIN, 1 - MARGIN / 2)


def fetch_seconds(cached: CachedExperts) -> float:
    """The time that one pinned expert takes to reach the GPU. This overwrites a staging slot."""
    launch, move = cached.launch, [1, cached.pinned_experts()[0], cached.prefetch_slot]
    moves = torch.tensor(move, dtype=torch.int32, device=launch.device)
    work = (launch, cached.residency, cached.in_slots, moves, range(1))
    return device_seconds(launch.device, partial(cached.source.fetch_pinned, *work))
