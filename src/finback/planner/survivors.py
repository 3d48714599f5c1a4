"""Plans a running cluster again, over the nodes that it has now, for `--replan`.

Open requests rely on the context, the chunk and the slots, so those stay. The KV cache's pool is
sized afresh, since the memory that it had grown into may now be needed for weights.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from finback.core.errors import DeviceError, ModelFileError
from finback.core.placement import Capacity, LayerRange
from finback.planner.cluster import (
    ClusterPlan,
    Node,
    node_costs,
    plan_ranges,
    ranges_of,
    with_sizes_of,
)
from finback.planner.layer_counts import best_counts, cheapest
from finback.weights.checkpoint import Checkpoint
from finback.weights.stand_ins import with_stand_ins


@dataclass(frozen=True)
class Survivor:
    """A node, and the parts of the model that its files let it run."""

    node: Node
    layers: frozenset[int]
    head: bool


def plan_survivors(
    checkpoint: Checkpoint,
    survivors: Sequence[Survivor],
    capacity: Capacity,
    first_cut: Sequence[LayerRange] = (),
) -> ClusterPlan:
    """Share all layers among the `survivors`, in their order. The first is the coordinator.

    `first_cut` is the layers that the user named. It holds again once it has a node for each range.
    """
    sizes = {"ctx": capacity.ctx, "chunk": capacity.chunk, "max_streams": capacity.slots}
    own = replace(survivors[0].node.options, **sizes)  # type: ignore[arg-type]
    nodes = [with_sizes_of(own, each.node) for each in survivors]
    if named := _matched(nodes, first_cut):
        with suppress(DeviceError):  # a newcomer may be smaller than the worker that was lost
            return plan_ranges(checkpoint, nodes, named, "The nodes have their first layers again.")
    *before, last = ranges_of(_counts(with_stand_ins(checkpoint), nodes, survivors))
    if not (survivors[-1].head or survivors[0].head):
        raise ModelFileError("Neither the last node nor the coordinator can run the output head.")
    layer_ranges = [*before, replace(last, head=survivors[-1].head)]
    return plan_ranges(checkpoint, nodes, layer_ranges, "The layers are shared among the nodes.")


def _matched(nodes: Sequence[Node], cut: Sequence[LayerRange]) -> list[LayerRange] | None:
    """Give each node the range of `cut` that it names, or else the first that none names."""
    named = [node.layer_range for node in nodes]
    unnamed = [each for each in cut[1:] if each not in named]
    if len(nodes) != len(cut) or len(unnamed) != named[1:].count(None):
        return None
    return [cut[0], *(each or unnamed.pop(0) for each in named[1:])]


def _counts(
    checkpoint: Checkpoint, nodes: Sequence[Node], survivors: Sequence[Survivor]
) -> list[int]:
    """Choose each node's number of layers, for the least time a token.

    If no choice fits, all that is too much goes to one node, whose plan then says by how much.
    """
    layers = checkpoint.config.layers

    def in_files(index: int, wanted: range) -> bool:
        return survivors[index].layers.issuperset(wanted)

    costs = [node_costs(checkpoint, nodes, index) for index in range(len(nodes))]
    if counts := best_counts(costs, layers, in_files):
        return counts
    # The square root makes one large excess cheaper than two small ones.
    excesses = [
        {count: max(count - max(fitting, default=0), 0) ** 0.5 for count in range(1, layers + 1)}
        for fitting in costs
    ]
    if least := cheapest(excesses, layers, in_files):
        return least[1]
    if lacking := sorted(set(range(layers)).difference(*(each.layers for each in survivors))):
        raise ModelFileError(
            f"No node's files hold {len(lacking)} of the {layers} layers: "
            f"{', '.join(map(str, lacking))}."
        )
    raise ModelFileError("The nodes' files do not hold one run of consecutive layers each.")
