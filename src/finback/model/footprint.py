"""The memory that a stage needs beside its weights. Imports no torch."""

from finback.core.batch import pages_for
from finback.core.config import Config
from finback.core.placement import Backend, Capacity
from finback.model.layout import layer_layout

MIB = 2**20


def state_bytes(config: Config, layers: range, capacity: Capacity, roundings: bool = True) -> int:
    layouts = [layer_layout(config, layer, roundings=roundings) for layer in layers]
    slot = sum(layout.slot_bytes for layout in layouts) + 4 * pages_for(capacity.ctx)
    return capacity.slots * slot + capacity.pages * sum(layout.page_bytes for layout in layouts)


def scratch_bytes(config: Config, capacity: Capacity, backend: Backend) -> int:
    """An upper estimate for the largest step, with captured graphs and the allocator's slack."""
    input_bytes = 2 if backend == "triton" else 4
    streams = 4 * config.streams * config.width
    queries = input_bytes * config.heads * config.head_dim
    expert_outputs = 4 * (config.experts_used + 1) * config.width
    row = 2 * streams + 4 * queries + 2 * expert_outputs
    return capacity.chunk * row + 768 * MIB
