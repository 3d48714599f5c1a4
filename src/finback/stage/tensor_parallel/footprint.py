"""The memory that a rank takes for the exchange. Imports no torch.

A step's gathered parts need none of their own, since a rank has fewer heads than the estimate of
its activations counts.
"""

from finback.core.placement import WHOLE, Shard
from finback.core.units import MIB
from finback.ops.backend import Backend

NCCL_BYTES = 768 * MIB  # a generous guess at its kernels and its buffers for eight ranks


def exchange_bytes(backend: Backend, shard: Shard) -> int:
    return NCCL_BYTES if backend.gpu_kernels and shard != WHOLE else 0
