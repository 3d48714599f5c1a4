"""Plans several nodes as one: who runs which layers, and sizes that all can hold. Pure."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, replace

from finback.core.errors import DeviceError, OptionError
from finback.core.placement import LOCAL, Capacity, LayerRange, Placement
from finback.hardware.devices import Hardware
from finback.planner.layer_ranges import gaps, parse_layer_range, portion
from finback.planner.memory.capacity import DEFAULT_CTX
from finback.planner.options import Options
from finback.planner.plan import HYBRID_SLOTS, plan
from finback.planner.report.estimate import estimate_decode, token_seconds
from finback.planner.report.summary import Report
from finback.weights.checkpoint import Checkpoint
from finback.weights.stand_ins import with_stand_ins

TRIAL_CHUNK = 2048
# The estimate sees decoding alone, but cold experts also cross the bus for each chunk of a prompt.
HYBRID_HANDICAP = 1.1
# Among splits that decode about equally fast, the most even one overlaps its steps best.
EVENNESS = 0.1

_Costs = dict[int, tuple[float, bool]]  # by number of layers: seconds a token, and whether hybrid


@dataclass(frozen=True, kw_only=True)
class Node:
    name: str
    hardware: Hardware
    options: Options
    layer_range: LayerRange | None = None  # None leaves it to the planner
    loaded: tuple[LayerRange, Capacity] | None = None  # what it holds from an earlier coordinator


@dataclass(frozen=True)
class ClusterPlan:
    layer_ranges: tuple[LayerRange, ...]  # in the order of the nodes
    report: Report


def plan_cluster(checkpoint: Checkpoint, nodes: Sequence[Node]) -> ClusterPlan:
    """The coordinator comes first, and its options set the sizes. All have a share, or none."""
    nodes = [_with_sizes_of(nodes[0].options, node) for node in nodes]
    if named := [node.layer_range for node in nodes if node.layer_range]:
        return _plan_shares(checkpoint, nodes, named, "The nodes' layers were named.")
    if kept := _loaded_shares(nodes, checkpoint.config.layers):
        with suppress(DeviceError):
            return _plan_shares(checkpoint, nodes, kept, "The workers keep the layers they hold.")
    why = "The layers are shared among the nodes for the least time a token."
    return _plan_shares(checkpoint, nodes, _fastest_shares(checkpoint, nodes), why)


def plan_assumed(
    checkpoint: Checkpoint, machines: Mapping[str, Hardware], options: Options, layers: str | None
) -> Report:
    """As if workers without flags had joined a coordinator that has `options` and `layers`."""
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
            options=options if name == LOCAL else Options(),
            layer_range=layer_ranges[index] if layer_ranges else None,
        )
        for index, (name, hardware) in enumerate(machines.items())
    ]
    return plan_cluster(checkpoint, nodes).report


def join_placements(parts: Sequence[tuple[str, Placement]], why: str) -> Placement:
    """One placement from each node's own, in the order in which a step passes the stages."""
    stages = [replace(stage, node=name) for name, part in parts for stage in part.stages]
    reasons = [f"On {_spoken(name)}: {part.reason}" for name, part in parts]
    return Placement(
        stages=tuple(sorted(stages, key=lambda stage: stage.layers.start)),
        capacity=parts[0][1].capacity,
        reason=" ".join([why, *reasons]).strip(),
        cache_bytes=parts[0][1].cache_bytes,
    )


def _plan_shares(
    checkpoint: Checkpoint, nodes: Sequence[Node], layer_ranges: Sequence[LayerRange], why: str
) -> ClusterPlan:
    layer_ranges = [
        replace(
            layer_ranges[0], head=not any(layer_range.head for layer_range in layer_ranges[1:])
        ),
        *layer_ranges[1:],
    ]
    checkpoint.require(layer_ranges[0].layers, embedding=True, head=layer_ranges[0].head)
    checkpoint = with_stand_ins(checkpoint)
    pairs = list(zip(nodes, layer_ranges, strict=True))
    offers = [astuple(_plan_node(checkpoint, *pair).capacity) for pair in pairs]
    ctx, chunk, slots, pages = map(min, *offers)
    capacity = Capacity(ctx=ctx, chunk=chunk, slots=slots, pages=pages)
    for node, layer_range in pairs:  # a few more spare pages are not worth loading a worker again
        if node.loaded and node.loaded[0] == layer_range:
            smaller = replace(capacity, pages=min(capacity.pages, node.loaded[1].pages))
            capacity = smaller if node.loaded[1].covers(smaller) else capacity
    parts = [
        (node.name, _plan_node(checkpoint, node, layer_range, capacity))
        for node, layer_range in pairs
    ]
    placement = join_placements(parts, why)
    estimate = estimate_decode(checkpoint, {node.name: node.hardware for node in nodes}, placement)
    return ClusterPlan(tuple(layer_ranges), Report(placement, estimate))


def _plan_node(
    checkpoint: Checkpoint, node: Node, layer_range: LayerRange, capacity: Capacity | None = None
) -> Placement:
    try:
        return plan(checkpoint, node.hardware, node.options, layer_range, capacity)
    except (DeviceError, OptionError) as error:
        raise type(error)(f"On {_spoken(node.name)}, with layers {layer_range}: {error}") from None


def _spoken(name: str) -> str:
    return "the coordinator" if name == LOCAL else name


def _loaded_shares(nodes: Sequence[Node], layers: int) -> list[LayerRange] | None:
    """If the workers hold all but the first layers, each once."""
    held = [node.loaded[0] for node in nodes[1:] if node.loaded]
    if len(held) < len(nodes) - 1:
        return None
    layer_ranges = [LayerRange(0, min(layer_range.start for layer_range in held), False), *held]
    once = sum(len(layer_range.layers) for layer_range in layer_ranges) == layers and not gaps(
        layer_ranges, layers
    )
    return layer_ranges if once else None


def _fastest_shares(checkpoint: Checkpoint, nodes: Sequence[Node]) -> list[LayerRange]:
    layers = checkpoint.config.layers
    if len(nodes) > layers:
        raise OptionError(f"{len(nodes)} nodes cannot share only {layers} layers.")
    # Left free, the sizes would shrink to nothing to fit one more layer on the fastest node.
    for trial in ([_with_useful_sizes(checkpoint, node) for node in nodes], nodes):
        costs = [_costs(checkpoint, node, i, len(nodes)) for i, node in enumerate(trial)]
        if counts := _best_counts(costs, layers):
            break
    else:  # an even split, whose plan then says which node is too small
        counts = [(layers + index) // len(nodes) for index in range(len(nodes))]
    starts = [sum(counts[:index]) for index in range(len(nodes))]
    return [LayerRange(s, s + n, s + n == layers) for s, n in zip(starts, counts, strict=True)]


def _with_sizes_of(own: Options, node: Node) -> Node:
    options = replace(node.options, ctx=own.ctx, chunk=own.chunk, max_streams=own.max_streams)
    return replace(node, options=replace(options, roundings=own.roundings))


def _with_useful_sizes(checkpoint: Checkpoint, node: Node) -> Node:
    options = replace(
        node.options,
        ctx=node.options.ctx or min(DEFAULT_CTX, checkpoint.config.max_context),
        chunk=node.options.chunk or TRIAL_CHUNK,
        max_streams=node.options.max_streams or HYBRID_SLOTS,
    )
    return replace(node, options=options)


def _costs(checkpoint: Checkpoint, node: Node, index: int, nodes: int) -> _Costs:
    """Layers are much alike in size, so a node in the middle is tried on the middle ones."""
    layers, costs = checkpoint.config.layers, {}
    for count in range(1, layers - nodes + 2):
        start = (layers - count) * index // (nodes - 1)
        layer_range = LayerRange(start, start + count, index == nodes - 1)
        with suppress(DeviceError, OptionError):
            stages = plan(checkpoint, node.hardware, node.options, layer_range).stages
            seconds = sum(token_seconds(checkpoint, node.hardware, stage) for stage in stages)
            costs[count] = seconds, any(stage.hybrid for stage in stages)
    return costs


def _best_counts(costs: Sequence[_Costs], layers: int) -> list[int] | None:
    times = [{count: seconds for count, (seconds, _) in node.items()} for node in costs]
    if (fastest := _cheapest(times, layers)) is None:
        return None
    evened = [{n: t + EVENNESS * t * t / fastest[0] for n, t in node.items()} for node in times]
    whole = [
        {count: time for count, time in node.items() if not cost[count][1]}
        for node, cost in zip(evened, costs, strict=True)
    ]
    best, resident = _cheapest(evened, layers) or fastest, _cheapest(whole, layers)
    return (resident if resident and resident[0] <= HYBRID_HANDICAP * best[0] else best)[1]


def _cheapest(costs: Sequence[dict[int, float]], layers: int) -> tuple[float, list[int]] | None:
    """One count from each node's table, adding up to `layers` at the least cost."""
    best: dict[int, tuple[float, list[int]]] = {0: (0.0, [])}
    for node in costs:
        before, best = best, {}
        for taken, (total, counts) in before.items():
            for count, cost in node.items():
                choice = (total + cost, [*counts, count])
                best[taken + count] = min(best.get(taken + count, choice), choice)
    return best.get(layers)
