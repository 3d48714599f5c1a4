"""Ways to cut the layers into consecutive ranges, one for each pipeline-parallel stage."""

import math
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate, pairwise


def by_fractions(layers: int, fractions: Sequence[Fraction]) -> list[range]:
    """Cut in proportion to `fractions`. Each boundary is rounded, a half upwards."""
    total = sum(fractions)
    ends = [math.floor(upto * layers / total + Fraction(1, 2)) for upto in accumulate(fractions)]
    return _ranges(ends)


def none_empty(cut: Sequence[range]) -> list[range]:
    """Move boundaries just far enough for every range to have a layer."""
    ends = [0]
    for index, stage in enumerate(cut, 1):
        latest = cut[-1].stop - (len(cut) - index)
        ends.append(min(max(stage.stop, ends[-1] + 1), latest))
    return _ranges(ends[1:])


def last_from(cut: Sequence[range], layer: int) -> list[range]:
    """Move boundaries just far enough for the last range to start no later than `layer`."""
    ends = [
        min(stage.stop, layer - (len(cut) - 1 - index)) for index, stage in enumerate(cut[:-1], 1)
    ]
    return _ranges([*ends, cut[-1].stop])


def by_room(layers: int, rooms: Sequence[float]) -> list[range]:
    """Cut so that the fullest device has the most room left. `rooms` are counted in layers."""
    counts = [1] * len(rooms)
    for _ in range(layers - len(rooms)):
        counts[max(range(len(rooms)), key=lambda index: rooms[index] - counts[index])] += 1
    return _ranges(list(accumulate(counts)))


def by_sizes(sizes: Sequence[int], rooms: Sequence[float]) -> list[range]:
    """Cut as `by_room` does, for layers of unlike `sizes`. Those and `rooms` are in bytes."""
    before = list(accumulate(sizes, initial=0))
    # For each number of layers placed so far: the room on the fullest device, and the ranges' ends.
    best: dict[int, tuple[float, list[int]]] = {0: (math.inf, [])}
    for room in rooms:
        best = {
            end: max(
                (min(least, room - before[end] + before[start]), [*ends, end])
                for start, (least, ends) in best.items()
                if start < end
            )
            for end in range(min(best) + 1, len(sizes) + 1)
        }
    return _ranges(best[len(sizes)][1])


def lightest(
    cut: Sequence[range], fractions: Sequence[Fraction], carried: Sequence[int]
) -> list[range]:
    """Return a cut as even as this one whose boundaries carry the least, or this one on a tie.

    `carried` has the bytes that cross before each layer. No range may exceed its part of the layers
    by `fractions`, rounded up, since the longest sets a pipeline's pace.
    """
    layers = len(carried)
    costs = [*carried, 0]
    # For each number of layers placed so far: the bytes that cross, and the ranges' ends.
    best: dict[int, tuple[int, list[int]]] = {0: (0, [])}
    for own, fraction in zip(cut, fractions, strict=True):
        most = max(math.ceil(layers * fraction / sum(fractions)), len(own))
        before, best = best, {}
        for start, (total, ends) in before.items():
            for end in range(start + 1, min(start + most, layers) + 1):
                choice = total + costs[end], [*ends, end]
                best[end] = min(best.get(end, choice), choice)
    least, ends = best[layers]
    return _ranges(ends) if least < sum(costs[each.stop] for each in cut) else list(cut)


def _ranges(ends: Sequence[int]) -> list[range]:
    return [range(start, stop) for start, stop in pairwise([0, *ends])]
