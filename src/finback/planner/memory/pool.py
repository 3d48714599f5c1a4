"""Grows the KV cache's pool into the memory that resident weights leave free."""

from collections.abc import Sequence
from dataclasses import replace

from finback.core.placement import Capacity
from finback.core.units import GIB, MIB
from finback.planner.memory.capacity import grow_pool
from finback.planner.memory.demand import DeviceDemand

# In the host's RAM, pages compete with the prefix cache and with mapped weights.
MAX_UNIFIED_BYTES = 4 * GIB
MAX_CPU_BYTES = 256 * MIB  # the CPU is too slow to fill more


def with_spare_pages(demands: Sequence[DeviceDemand], capacity: Capacity) -> Capacity:
    """Add as many pages as every device can spare, up to a context for every slot."""
    floors = [(demand, demand.room(capacity) - _spare(demand, capacity)) for demand in demands]
    return grow_pool(
        capacity, lambda larger: all(demand.room(larger) >= floor for demand, floor in floors)
    )


def _spare(demand: DeviceDemand, capacity: Capacity) -> int:
    """Return the bytes that more pages may take on a device.

    That is at most half of what is free there, so that other programs still find room.
    """
    half = (demand.room(capacity) - demand.resident_weights) // 2
    if demand.device.gpu and not demand.device.unified:
        return half
    pool_bytes = demand.room(replace(capacity, pages=0)) - demand.room(capacity)
    return min(half, (MAX_UNIFIED_BYTES if demand.device.gpu else MAX_CPU_BYTES) - pool_bytes)
