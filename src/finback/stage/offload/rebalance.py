"""Keeps the most used experts anchored, for layers whose experts RAM does not hold in full.

No miss evicts an anchored expert, since it has no copy in RAM. So every so often the host counts
the uses, and exchanges a few anchored experts that have cooled for others. It does that between
two steps and waits for the device, so that no kernel sees an exchange half done.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from finback.stage.offload.layer import CachedExperts
from finback.stage.offload.source import TieredSource
from finback.stage.runner.inputs import on_device

PERIOD_STEPS = 64  # small steps between two counts
HORIZON_STEPS = 4096  # after so many, a use counts for about a third
MAX_EXCHANGES = 32  # at a time; each waits for a read from the disk
# An exchange costs as much as many misses, so the newcomer must be used clearly more.
MIN_RATIO, MIN_LEAD = 1.5, 8.0


class _Exchange(NamedTuple):
    gain: float
    row: int  # of the layer
    cooled: int
    rising: int


def recent_uses(uses: Sequence[int], experts_used: int) -> NDArray[np.float64]:
    """A profile's uses, scaled down to those of one horizon."""
    return np.array(uses, np.float64) * min(1, experts_used * HORIZON_STEPS / max(sum(uses), 1))


class Rebalancer:
    """Counts the recent uses of some layers' experts, and exchanges their anchored ones."""

    def __init__(self, layers: Sequence[tuple[CachedExperts, TieredSource]]) -> None:
        self._layers = layers
        self._counted = self._read("uses")
        self._steps = 0
        self.exchanges = 0

    def before_step(self) -> None:
        """Count a small step, which no loan may overlap, and rebalance if that is due."""
        self._steps += 1
        if self._steps % PERIOD_STEPS:
            return
        counted, self._counted = self._counted, self._read("uses")
        for (_, source), before, now in zip(self._layers, counted, self._counted, strict=True):
            source.recent_uses *= 1 - PERIOD_STEPS / HORIZON_STEPS
            source.recent_uses += now - before
        hot_slots = self._read("hot_slot")
        worthwhile = [
            each for row, slots in enumerate(hot_slots) for each in self._worthwhile(row, slots)
        ]
        for _, row, cooled, rising in sorted(worthwhile, reverse=True)[:MAX_EXCHANGES]:
            self._exchange(*self._layers[row], cooled, rising, hot_slots[row])

    def _read(self, field: str) -> list[NDArray[np.int64]]:
        """One of the residencies' tensors for every layer, in a single copy to the host."""
        tensors = [getattr(cached.residency, field) for cached, _ in self._layers]
        joined = torch.cat(tensors).cpu()
        return [part.numpy() for part in joined.split_with_sizes([len(each) for each in tensors])]

    def _worthwhile(self, row: int, hot_slots: NDArray[np.int64]) -> list[_Exchange]:
        cached, source = self._layers[row]
        uses, anchored = source.recent_uses, hot_slots >= cached.residency.anchors
        ranked = np.argsort(uses, kind="stable")
        pairs = zip(ranked[anchored[ranked]], ranked[~anchored[ranked]][::-1], strict=False)
        return [
            _Exchange(uses[rising] - uses[cooled], row, int(cooled), int(rising))
            for cooled, rising in pairs
            if uses[rising] > MIN_RATIO * uses[cooled] + MIN_LEAD
        ]

    def _exchange(
        self,
        cached: CachedExperts,
        source: TieredSource,
        cooled: int,
        rising: int,
        hot_slots: NDArray[np.int64],
    ) -> None:
        """Give each of two experts the other's hot slot and host slot, whichever it has."""

        def fetch(expert: int, slot: int) -> None:
            move = on_device(np.array([1, expert, slot], np.int32), cached.launch.device)
            source.fetch(cached.launch, cached.pool, move, range(1))

        anchor, other = int(hot_slots[cooled]), int(hot_slots[rising])
        fetch(rising, anchor)
        source.replace(rising, cooled)
        if other >= 0:  # a slot that is never lent must not fall vacant: `most_cold` counts on it
            fetch(cooled, other)
        cached.residency.hot_slot[rising : rising + 1].fill_(anchor)
        cached.residency.hot_slot[cooled : cooled + 1].fill_(other)
        self.exchanges += 1
