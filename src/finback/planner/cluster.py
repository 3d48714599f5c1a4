"""Plans pipeline parallelism across nodes: each one's layers, and sizes that all can hold."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from itertools import accumulate, pairwise

from finback.core.errors import DeviceError, OptionError
from finback.core.placement import LOCAL, Capacity, LayerRange, Placement
from finback.hardware.devices import Hardware
from finback.model.cuts import cut_bytes
from finback.planner.layer_counts import NodeCosts, best_counts
from finback.planner.layer_ranges import gaps, parse_layer_range, portion
from finback.planner.memory.capacity import wanted_ctx
from finback.planner.options import Options
from finback.planner.plan import HYBRID_SLOTS, plan
from finback.planner.report.calibration import NETWORK_BANDWIDTH
from finback.planner.report.estimate import estimate_speed, token_seconds
from finback.planner.report.replicas import find_replicas
from finback.planner.report.stage_time import Workload
from finback.planner.report.summary import Report
from finback.weights.checkpoint import Checkpoint
from finback.weights.stand_ins import with_stand_ins

TRIAL_CHUNK = 2048  # that each node must have room for while cuts are compared


@dataclass(frozen=True, kw_only=True)
class Node:
    """One process of a cluster, with the hardware and the options that it reported."""

    name: str
    hardware: Hardware
    options: Options
    layer_range: LayerRange | None = None  # None leaves it to the planner
    loaded: tuple[LayerRange, Capacity] | None = None  # what it holds from an earlier coordinator


@dataclass(frozen=True)
class ClusterPlan:
    """The layers of every node, and the placement that they make together."""

    layer_ranges: tuple[LayerRange, ...]  # in the order of the nodes
    report: Report
    own: Placement  # the coordinator's part


def plan_cluster(checkpoint: Checkpoint, nodes: Sequence[Node]) -> ClusterPlan:
    """Plan a cluster. The first node is the coordinator, whose options set the sizes.

    Either every node has a `layer_range`, or none has.
    """
    nodes = [with_sizes_of(nodes[0].options, node) for node in nodes]
    if named := [node.layer_range for node in nodes if node.layer_range]:
        return plan_ranges(checkpoint, nodes, named, "The nodes' layers were named.")
    if kept := _loaded_ranges(nodes, checkpoint.config.layers):
        with suppress(DeviceError):
            return plan_ranges(checkpoint, nodes, kept, "The workers keep the layers they hold.")
    why = "The layers are shared among the nodes for the least time a token."
    return plan_ranges(checkpoint, nodes, _fastest_ranges(checkpoint, nodes), why)


def plan_assumed(
    checkpoint: Checkpoint, machines: Mapping[str, Hardware], options: Options, layers: str | None
) -> Report:
    """Plan as if workers had joined a coordinator with `options` and `layers`.

    Their only flag is the coordinator's `--tensor-parallel`.
    """
    total = checkpoint.config.layers
    layer_ranges = [] if layers is None else [parse_layer_range(layers, total, coordinator=True)]
    while 0 < len(layer_ranges) < len(machines):
        if not (missing := gaps(layer_ranges, total)):
            raise OptionError(f"--layers {layers} leaves too few for {len(machines) - 1} workers.")
        layer_ranges.append(portion(missing, len(machines) - len(layer_ranges)))
    nodes = [
        Node(
            name=name,
            hardware=hardware,
            options=options if name == LOCAL else Options(tensor_parallel=options.tensor_parallel),
            layer_range=layer_ranges[index] if layer_ranges else None,
        )
        for index, (name, hardware) in enumerate(machines.items())
    ]
    report = plan_cluster(checkpoint, nodes).report
    replicas = find_replicas(checkpoint, machines, options, report.placement.capacity)
    return replace(report, replicas=replicas)


def join_placements(parts: Sequence[tuple[str, Placement]], why: str) -> Placement:
    """Join the nodes' own placements into one, with its stages in the order of the layers."""
    stages = [replace(stage, node=name) for name, part in parts for stage in part.stages]
    reasons = [f"On {_display_name(name)}: {part.reason}" for name, part in parts]
    return Placement(
        stages=tuple(sorted(stages, key=lambda stage: stage.layers.start)),
        capacity=parts[0][1].capacity,
        reason=" ".join([why, *reasons]).strip(),
        cache_bytes=parts[0][1].cache_bytes,
    )


def plan_ranges(
    checkpoint: Checkpoint, nodes: Sequence[Node], layer_ranges: Sequence[LayerRange], why: str
) -> ClusterPlan:
    """Plan nodes whose layers are settled, at the largest sizes that all of them can hold.

    The coordinator takes the head if no worker has it.
    """
    own, *of_workers = layer_ranges
    own = replace(own, head=not any(each.head for each in of_workers))
    layer_ranges = [own, *of_workers]
    checkpoint.require(own.layers, embedding=True, head=own.head)
    checkpoint = with_stand_ins(checkpoint)
    pairs = list(zip(nodes, layer_ranges, strict=True))
    steps = _prompt_steps(nodes)
    offers = [astuple(_plan_node(checkpoint, *pair, steps).capacity) for pair in pairs]
    ctx, chunk, slots, pages, _ = map(min, zip(*offers, strict=True))
    capacity = Capacity(ctx=ctx, chunk=chunk, slots=slots, pages=pages, prompt_steps=steps)
    for node, layer_range in pairs:  # a few more spare pages are not worth loading a worker again
        if node.loaded and node.loaded[0] == layer_range and not node.options.pool_tokens:
            smaller = replace(capacity, pages=min(capacity.pages, node.loaded[1].pages))
            capacity = smaller if node.loaded[1].covers(smaller) else capacity
    parts = [
        (node.name, _plan_node(checkpoint, node, layer_range, steps, capacity))
        for node, layer_range in pairs
    ]
    placement = join_placements(parts, why)
    machines = {node.name: node.hardware for node in nodes}
    estimate = estimate_speed(
        checkpoint, machines, placement, nodes[0].options.dist_activation_bits
    )
    return ClusterPlan(tuple(layer_ranges), Report(placement, estimate), parts[0][1])


def _prompt_steps(nodes: Sequence[Node]) -> int:
    """Return enough prompt steps for one on each device that may get a stage, and the next."""
    if len(nodes) == 1:  # a coordinator that has lost all of its workers
        return 0
    return 1 + sum(
        max(len(node.options.named_devices or node.hardware.gpus) // node.options.ranks, 1)
        for node in nodes
    )


def _plan_node(
    checkpoint: Checkpoint,
    node: Node,
    layer_range: LayerRange,
    prompt_steps: int,
    capacity: Capacity | None = None,
) -> Placement:
    hardware, options = node.hardware, node.options
    try:
        return plan(checkpoint, hardware, options, layer_range, capacity, prompt_steps=prompt_steps)
    except (DeviceError, OptionError) as error:
        raise type(error)(
            f"On {_display_name(node.name)}, with layers {layer_range}: {error}"
        ) from None


def _display_name(name: str) -> str:
    return "the coordinator" if name == LOCAL else name


def _loaded_ranges(nodes: Sequence[Node], layers: int) -> list[LayerRange] | None:
    """Return the cut that the workers have loaded, or None if it has a gap or an overlap."""
    held = [node.loaded[0] for node in nodes[1:] if node.loaded]
    if len(held) < len(nodes) - 1:
        return None
    layer_ranges = [LayerRange(0, min(layer_range.start for layer_range in held), False), *held]
    if sum(len(each.layers) for each in layer_ranges) != layers or gaps(layer_ranges, layers):
        return None
    return layer_ranges


def _fastest_ranges(checkpoint: Checkpoint, nodes: Sequence[Node]) -> list[LayerRange]:
    """Return the cut over the nodes with the least estimated time for a token."""
    layers = checkpoint.config.layers
    if len(nodes) > layers:
        raise OptionError(f"{len(nodes)} nodes cannot share only {layers} layers.")
    # Left free, the sizes would shrink to nothing to fit one more layer on the fastest node.
    for trial in ([_with_useful_sizes(checkpoint, node) for node in nodes], nodes):
        costs = [node_costs(checkpoint, trial, index) for index in range(len(nodes))]
        if counts := best_counts(costs, layers, crossings=_crossing_seconds(checkpoint)):
            break
    else:  # an even split, whose plan then says which node is too small
        counts = [(layers + index) // len(nodes) for index in range(len(nodes))]
    return ranges_of(counts)


def _crossing_seconds(checkpoint: Checkpoint) -> dict[int, float]:
    """Estimate the time that a cut before each layer costs a token beyond the lightest cut's."""
    config = checkpoint.config
    carried = {layer: cut_bytes(config, layer) for layer in range(1, config.layers)}
    least = min(carried.values(), default=0)
    return {layer: (size - least) / NETWORK_BANDWIDTH for layer, size in carried.items()}


def ranges_of(counts: Sequence[int]) -> list[LayerRange]:
    """Return consecutive ranges of so many layers each. The last has the head."""
    boundaries, end = accumulate(counts, initial=0), sum(counts)
    return [LayerRange(start, stop, stop == end) for start, stop in pairwise(boundaries)]


def with_sizes_of(own: Options, node: Node) -> Node:
    """Give a node the options that must be the same throughout a cluster."""
    options = replace(
        node.options,
        ctx=own.ctx,
        chunk=own.chunk,
        max_streams=own.max_streams,
        pool_tokens=own.pool_tokens,
        roundings=own.roundings,
    )
    return replace(node, options=options)


def _with_useful_sizes(checkpoint: Checkpoint, node: Node) -> Node:
    """Fix the sizes that a node's options leave open, so that a trial plan cannot shrink them."""
    ctx = wanted_ctx(node.options, checkpoint.config.max_context)
    options = replace(
        node.options,
        ctx=ctx,
        pool_tokens=node.options.pool_tokens or ctx,  # growing it would only take time
        chunk=node.options.chunk or TRIAL_CHUNK,
        max_streams=node.options.max_streams or HYBRID_SLOTS,
    )
    return replace(node, options=options)


def node_costs(checkpoint: Checkpoint, nodes: Sequence[Node], index: int) -> NodeCosts:
    """Estimate a node's time for a token, at each number of layers that it can hold.

    Layers are much alike in size, so a node in the middle is tried on the middle ones.
    """
    layers, costs = checkpoint.config.layers, {}
    work = Workload.of(checkpoint)
    node, last, steps = nodes[index], len(nodes) - 1, _prompt_steps(nodes)
    for count in range(1, layers - last + 1):
        start = (layers - count) * index // max(last, 1)
        layer_range = LayerRange(start, start + count, index == last)
        with suppress(DeviceError, OptionError):
            stages = _plan_node(checkpoint, node, layer_range, steps).stages
            seconds = sum(token_seconds(work, node.hardware, stage) for stage in stages)
            costs[count] = seconds, any(stage.hybrid for stage in stages)
    return costs
