"""How the expert cache divides its one buffer on the GPU, and what that saves. Imports no torch.

    a small step:  | staging | hot slots                                              |
    a large step:  | staging area | staging area | scratch        | hot slots         |

A large step *borrows* its staging and scratch from the hot slots. Those lie in rows that have one
slot of each layer, so that a loan takes equally many from all. A layer numbers its expert slots
from the start of the buffer, in its own experts' size.
"""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from finback.core.config import Config
from finback.weights.checkpoint import Checkpoint

BYTES_MAPPED = 512  # of pinned host memory, by each byte of a GPU's page tables
STAGED_TOKENS = 4  # a small step of up to so many tokens always stages its misses in one tranche
TRANCHE_EXPERTS = 48  # enough for a staging area to keep the bus busy while another is computed
# A step this large uses nearly every expert, and computes for long enough to hide their fetch.
MIN_FETCH_ALL_TOKENS = 1024


class OffloadedLayer(NamedTuple):
    """A layer that has cold experts."""

    number: int
    experts: int
    hot: int
    expert_bytes: int  # of one
    evenly_used: bool = False  # as when it routes by token id

    def slots_within(self, area: range) -> range:
        """The layer's expert slots that lie wholly within a range of bytes."""
        return range(-(-area.start // self.expert_bytes), area.stop // self.expert_bytes)


@dataclass(frozen=True)
class CacheLayout:
    """The places in an expert cache's buffer. An *area* is a range of its bytes."""

    layers: Sequence[OffloadedLayer]
    experts_used: int
    scratch_bytes: int = 0  # that the largest step takes from the buffer
    whole_layers: bool = True  # whether a large step stages a whole layer at once, given the room

    @cached_property
    def nbytes(self) -> int:
        return max(self._hot_end, self.small_area.stop + self.scratch_bytes)

    @property
    def saved_bytes(self) -> int:
        """The GPU bytes that offload frees, with the scratch that the buffer holds."""
        whole = sum(layer.experts * layer.expert_bytes for layer in self.layers)
        return whole - whole // BYTES_MAPPED + self.scratch_bytes - self.nbytes

    def prefetch_area(self, turn: int) -> range:
        """Room for a small step's prefetched expert. Consecutive layers take turns in two."""
        return _nth(turn % 2, self._room(1))

    @cached_property
    def small_area(self) -> range:
        """Where a small step stages its misses. No hot slot lies before its end."""
        experts = min(STAGED_TOKENS * self.experts_used, self._most_experts)
        start = self.prefetch_area(1).stop
        return range(start, start + self._room(experts))

    def large_area(self, turn: int, *, fetches_all: bool) -> range:
        """One of the two areas that the tranches of a larger step take turns in."""
        most = self._area_bytes if fetches_all else self._room(TRANCHE_EXPERTS)
        return _nth(turn % 2, min(self._area_bytes, most))

    @cached_property
    def scratch_area(self) -> range:
        start = self._staging_end(self._area_bytes)
        return range(start, start + self.scratch_bytes)

    @cached_property
    def hot_slots(self) -> dict[int, list[int]]:
        """Each layer's hot slots, in ascending order. The first ones are lent first."""
        slots: dict[int, list[int]] = {layer.number: [] for layer in self.layers}
        for size, first, _ in self._groups:
            group = [layer for layer in self.layers if layer.expert_bytes == size]
            numbers = itertools.count(first)
            # The longer layers have the short rows at the start, so that all keep equally many.
            for row in range(max(layer.hot for layer in group), 0, -1):
                for layer in group:
                    if layer.hot >= row:
                        slots[layer.number].append(next(numbers))
        return slots

    def kept_slots(self, layer: OffloadedLayer) -> list[int]:
        """The layer's hot slots that no step borrows."""
        return self._slots_from(layer, self.scratch_area.stop)

    def _slots_from(self, layer: OffloadedLayer, start: int) -> list[int]:
        return [slot for slot in self.hot_slots[layer.number] if slot * layer.expert_bytes >= start]

    @cached_property
    def _area_bytes(self) -> int:
        """The size of a large step's staging area: a layer's cold and lent experts, if they fit."""
        spare = self.nbytes - self.scratch_bytes
        most = spare // (2 * self._unit) * self._unit
        if not self.whole_layers:
            most = min(most, self._room(TRANCHE_EXPERTS))
        size = 0
        while True:  # a larger area borrows more slots, whose experts it must then hold too
            lent = self._staging_end(size) + self.scratch_bytes
            cold = max(each.experts - len(self._slots_from(each, lent)) for each in self.layers)
            if min(self._room(cold), most) == size:
                return size
            size = min(self._room(cold), most)

    def _staging_end(self, area_bytes: int) -> int:
        return max(2 * area_bytes, self.small_area.stop)

    @property
    def _hot_end(self) -> int:
        size, first, count = self._groups[-1]
        return size * (first + count)

    @cached_property
    def _groups(self) -> list[tuple[int, int, int]]:
        """The hot slots of each size: that size, their first number and their count.

        The commonest size comes first, so that a loan is spread over the most layers.
        """
        groups, end = [], self.small_area.stop
        for size, _ in Counter(layer.expert_bytes for layer in self.layers).most_common():
            count = sum(layer.hot for layer in self.layers if layer.expert_bytes == size)
            first = -(-end // size)
            groups.append((size, first, count))
            end = size * (first + count)
        return groups

    def _room(self, experts: int) -> int:
        """The bytes that hold so many experts of any layer.

        A layer's expert slots are evenly spaced, so among other sizes they may start late.
        """
        mixed = any(layer.expert_bytes != self._unit for layer in self.layers)
        return (experts + mixed) * self._unit

    @cached_property
    def _unit(self) -> int:
        return max(layer.expert_bytes for layer in self.layers)

    @property
    def _most_experts(self) -> int:
        return max(layer.experts for layer in self.layers)


def _nth(index: int, size: int) -> range:
    return range(index * size, (index + 1) * size)


def offloaded_layers(
    checkpoint: Checkpoint, layers: range, cold_experts: int
) -> list[OffloadedLayer]:
    """The layers that have cold experts, when `layers` have so many in all."""
    config = checkpoint.config
    counts, hot_counts = config.expert_counts(layers), hot_experts(config, layers, cold_experts)
    return [
        OffloadedLayer(
            n, experts, hot, checkpoint.expert_bytes(n), config.layer(n).routing != "top_k"
        )
        for n, experts, hot in zip(layers, counts, hot_counts, strict=True)
        if hot < experts
    ]


def spread_evenly(total: int, limits: Sequence[int]) -> list[int]:
    """Divide `total` into parts as equal as their `limits` allow. Earlier ones take the rest."""
    remaining, growing = total, len(limits)
    for limit in sorted(limits):
        if limit * growing > remaining:
            break
        remaining, growing = remaining - limit, growing - 1
    if not growing:
        return list(limits)
    level, extra = divmod(remaining, growing)
    parts = [min(limit, level) for limit in limits]
    with_room = [index for index, limit in enumerate(limits) if limit > level]
    for index in with_room[:extra]:
        parts[index] += 1
    return parts


def spare_experts(config: Config, layers: range) -> list[int]:
    """How many experts each layer can offload while as many as one token uses stay hot."""
    return [experts - config.experts_used for experts in config.expert_counts(layers)]


def hot_experts(config: Config, layers: range, cold_experts: int) -> list[int]:
    """How many experts each layer keeps on the device. Earlier layers give up the remainder.

    All give up equally many, but none goes below one token's experts while another has more.
    """
    spare = spread_evenly(cold_experts, spare_experts(config, layers))
    beyond = spread_evenly(cold_experts - sum(spare), [config.experts_used] * len(layers))
    return [
        experts - first - second
        for experts, first, second in zip(config.expert_counts(layers), spare, beyond, strict=True)
    ]
