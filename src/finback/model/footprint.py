"""The memory that a stage needs. Imports no torch."""

from finback.core.batch import PAGE_TOKENS, pages_for
from finback.core.config import Config
from finback.core.placement import BackendName, Capacity
from finback.core.units import MIB
from finback.model.kv_layout import SPARE_POSITIONS, LayerLayout, layer_layout, layers_by_ratio
from finback.weights.checkpoint import Checkpoint, TensorInfo

# 40 MiB for each captured size. It also covers cuBLAS, torch's own kernels, and the small holes
# that loading leaves in torch's blocks.
GRAPH_BYTES = 560 * MIB
COMPILER_BYTES = 192 * MIB  # LLVM, once it has compiled the CPU's kernels
BYTES_MAPPED = 512  # of pinned host memory, by each byte of a GPU's page tables
STAGING_AREAS = 2  # one fills with a layer's cold experts while the layer before uses the other
STAGING_PIECES = 10  # of saved state, in pinned memory between a stage and the host


def routed_tensors(checkpoint: Checkpoint, layer: int) -> list[TensorInfo]:
    """The gate, up and down matrices of all of a layer's routed experts."""
    names = (f"blk.{layer}.ffn_{part}_exps.weight" for part in ("gate", "up", "down"))
    return [checkpoint.tensors[name] for name in names]


def expert_slots(config: Config, layers: range, cold_experts: int) -> list[int]:
    """How many experts each layer keeps on the device."""
    each, extra = divmod(cold_experts, len(layers) or 1)
    return [config.experts - each - (index < extra) for index in range(len(layers))]


def weight_bytes(
    checkpoint: Checkpoint, layers: range, *, embedding: bool, head: bool, cold_experts: int = 0
) -> int:
    """On the device. Cold experts take areas to pass through, and page tables to be found by."""
    total = sum(t.nbytes for t in checkpoint.require(layers, embedding=embedding, head=head))
    cold = _cold_experts(checkpoint, layers, cold_experts)
    areas, area = _staging(cold)
    tables = checkpoint.config.experts * sum(size for _, size in cold) // BYTES_MAPPED
    return total - sum(count * size for count, size in cold) + areas * area + tables


def expert_bytes(checkpoint: Checkpoint, layer: int) -> int:
    """Of one routed expert."""
    return sum(t.nbytes for t in routed_tensors(checkpoint, layer)) // checkpoint.config.experts


def staging_areas(checkpoint: Checkpoint, layers: range, cold_experts: int) -> tuple[int, int]:
    """How many areas all the layers share, and the bytes of each."""
    return _staging(_cold_experts(checkpoint, layers, cold_experts))


def _cold_experts(checkpoint: Checkpoint, layers: range, total: int) -> list[tuple[int, int]]:
    """For each layer that has any: how many, and the bytes of one."""
    config = checkpoint.config
    slots = zip(layers, expert_slots(config, layers, total), strict=True)
    return [
        (config.experts - count, expert_bytes(checkpoint, layer))
        for layer, count in slots
        if count < config.experts
    ]


def _staging(cold: list[tuple[int, int]]) -> tuple[int, int]:
    # A layer's slots are evenly spaced, so among other sizes its first may start late in an area.
    spare = len({size for _, size in cold}) > 1
    area = max(((count + spare) * size for count, size in cold), default=0)
    return min(STAGING_AREAS, len(cold)), area


def state_bytes(config: Config, layers: range, capacity: Capacity, roundings: bool = True) -> int:
    return capacity.slots * 4 * pages_for(capacity.ctx) + sum(
        count * (capacity.slots * layout.slot_bytes + capacity.pages * layout.page_bytes)
        for layout, count in _layouts(config, layers, roundings)
    )


def piece_bytes(config: Config, layers: range, roundings: bool = True) -> int:
    """The most saved state that moves at once: a snapshot, or some pages."""
    layouts = _layouts(config, layers, roundings)
    return 2 * sum(count * max(each.snapshot_bytes, each.page_bytes) for each, count in layouts)


def _layouts(config: Config, layers: range, roundings: bool) -> list[tuple[LayerLayout, int]]:
    """Each with the number of layers that have it."""
    groups = layers_by_ratio(config, layers)
    return [(layer_layout(config, group[0], roundings=roundings), len(group)) for group in groups]


def scratch_bytes(config: Config, capacity: Capacity, backend: BackendName) -> int:
    """An upper estimate of all that steps allocate, captured or not."""
    return step_bytes(config, capacity, backend) + (GRAPH_BYTES if backend == "triton" else 0)


def saving_bytes(config: Config, capacity: Capacity, backend: BackendName) -> int:
    """Pieces on their way, and the snapshots that a step takes inside its spans.

    Those are one for each span that is long enough, and one for every page, since waiting prompts
    may part from a span at each. Off a GPU the ferry's ring counts here too.
    """
    on_gpu = backend == "triton"
    spans = min(capacity.slots, capacity.chunk // (SPARE_POSITIONS + 1))
    inside = spans + capacity.chunk // PAGE_TOKENS
    piece = piece_bytes(config, range(config.layers), roundings=backend != "reference")
    return inside * piece // 2 + (2 if on_gpu else 2 + STAGING_PIECES) * piece


def step_bytes(config: Config, capacity: Capacity, backend: BackendName) -> int:
    """For the largest step, with room for fragmentation and for streams on their way in."""
    hidden = 4 * config.hc_mult * config.hidden_size
    queries = (2 if backend == "triton" else 4) * config.heads * config.head_dim
    expert_outputs = 4 * (config.experts_used + 1) * config.hidden_size
    row = 2 * hidden + 3 * queries + expert_outputs
    saving = saving_bytes(config, capacity, backend)
    if backend == "reference":  # decoded weights, and scores for each head of a few rows
        return 2 * capacity.chunk * row + 256 * MIB + 192 * config.heads * capacity.ctx + saving
    if backend == "cpu":  # the indexer scores 64 rows at a time, and a draw has two more vectors
        logits = 4 * config.vocab * max(256, 4 * capacity.slots)
        return 2 * capacity.chunk * row + COMPILER_BYTES + 64 * capacity.ctx + logits + saving
    index_scores = min(capacity.chunk * capacity.ctx, 256 * MIB)
    logits = 4 * config.vocab * max(256, 3 * capacity.slots)
    return capacity.chunk * row + index_scores + logits + saving
