"""Chooses how many layers each node of a cluster runs, from what each number would cost it."""

from collections.abc import Callable, Mapping, Sequence

# Cuts are compared by decode alone, but cold experts also cross the bus for each chunk of a prompt.
HYBRID_HANDICAP = 1.1
# Among splits that decode about equally fast, the most even one overlaps its steps best.
EVENNESS = 0.1

# For each number of layers that a node can hold: the seconds a token, and whether it offloads.
NodeCosts = dict[int, tuple[float, bool]]
# Whether the node with an index may be given some layers.
_Allowed = Callable[[int, range], bool]


def best_counts(
    costs: Sequence[NodeCosts],
    layers: int,
    allowed: _Allowed | None = None,
    crossings: Mapping[int, float] | None = None,
) -> list[int] | None:
    """Choose each node's number of layers, favouring even cuts and those without offload."""
    times = [{count: seconds for count, (seconds, _) in node.items()} for node in costs]
    if (fastest := cheapest(times, layers, allowed)) is None:
        return None
    fastest_seconds, _ = fastest
    # The squared term makes a cut dearer, the more of a token's time falls on one node.
    evened = [
        {count: time + EVENNESS * time * time / fastest_seconds for count, time in node.items()}
        for node in times
    ]
    without_offload = [
        {count: node[count] for count, (_, hybrid) in table.items() if not hybrid}
        for node, table in zip(evened, costs, strict=True)
    ]
    best_cost, counts = cheapest(evened, layers, allowed, crossings) or fastest
    if resident := cheapest(without_offload, layers, allowed, crossings):
        resident_cost, resident_counts = resident
        if resident_cost <= HYBRID_HANDICAP * best_cost:
            return resident_counts
    return counts


def cheapest(
    costs: Sequence[dict[int, float]],
    layers: int,
    allowed: _Allowed | None = None,
    crossings: Mapping[int, float] | None = None,
) -> tuple[float, list[int]] | None:
    """Choose a count from each node's table, so that they add up to `layers` at the least cost.

    The result is that cost and the counts, or None if no counts add up. `crossings` are the further
    costs of starting a node at some layers.
    """
    best: dict[int, tuple[float, list[int]]] = {0: (0.0, [])}
    for index, node in enumerate(costs):
        before, best = best, {}
        for taken, (total, counts) in before.items():
            for count, cost in node.items():
                if allowed and not allowed(index, range(taken, taken + count)):
                    continue
                crossing = crossings.get(taken, 0.0) if crossings else 0.0
                choice = (total + cost + crossing, [*counts, count])
                best[taken + count] = min(best.get(taken + count, choice), choice)
    return best.get(layers)
