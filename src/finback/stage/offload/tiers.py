"""How many of each layer's experts RAM holds, and what follows from that. Imports no torch.

If RAM cannot hold them all, the most used ones are *anchored*: they stay in hot slots that are
never lent, no miss evicts them, and so they need no copy in RAM. What RAM cannot hold of the others
is read from the disk. As few are anchored as will do, since only the rest follow use at once.
"""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

from finback.stage.offload.footprint import CacheLayout, OffloadedLayer


class Tiers(NamedTuple):
    """One layer's experts, counted by where they must be found."""

    anchored: int
    pinned: int
    on_disk: int  # some of these may be hot for a while

    @classmethod
    def of(cls, layout: CacheLayout, layer: OffloadedLayer, pinned: int) -> "Tiers":
        anchored = min(len(layout.kept_slots(layer)), layer.experts - pinned) if pinned else 0
        return cls(anchored, pinned, layer.experts - anchored - pinned)


def least_pinned_bytes(layout: CacheLayout) -> int:
    """The pinned memory with which no expert is left on the disk."""
    return _bytes(layout, _unanchored(layout))


def divide(layout: CacheLayout, pinned_bytes: int) -> list[Tiers]:
    """Share pinned memory among the layers, so that the disk gets the rarest experts of all."""
    counts = _evenly(layout, pinned_bytes)
    return [Tiers.of(layout, *each) for each in zip(layout.layers, counts, strict=True)]


def _evenly(layout: CacheLayout, pinned_bytes: int) -> list[int]:
    needs = _unanchored(layout)

    def dealt(turns: int) -> list[int]:
        """The counts after so many turns, in each of which one layer gains or loses an expert."""
        rounds, extra = divmod(turns, len(needs))
        return [
            min(max(need + _gain(layer, rounds + (index < extra)), 0), layer.experts)
            for index, (layer, need) in enumerate(zip(layout.layers, needs, strict=True))
        ]

    most = 2 * max(layer.experts for layer in layout.layers) * len(needs)
    turns = range(-most, most + 1)
    fitting = bisect.bisect_right(turns, pinned_bytes, key=lambda n: _bytes(layout, dealt(n)))
    return dealt(turns[fitting - 1])


def _gain(layer: OffloadedLayer, rounds: int) -> int:
    """The pinned experts that a layer gains in so many rounds, or if negative loses.

    A layer whose experts are used evenly has no rare ones, so it is the last to lose any. Half of
    another layer's experts are each used less than the average.
    """
    if rounds >= 0 or not layer.evenly_used:
        return rounds
    return min(rounds + layer.experts // 2, 0)


def _unanchored(layout: CacheLayout) -> list[int]:
    return [layer.experts - len(layout.kept_slots(layer)) for layer in layout.layers]


def _bytes(layout: CacheLayout, counts: Sequence[int]) -> int:
    return sum(n * layer.expert_bytes for layer, n in zip(layout.layers, counts, strict=True))
