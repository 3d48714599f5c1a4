"""What one device must hold of a cut model, and how many experts must go for that to fit."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from finback.core.placement import Capacity
from finback.planner.memory.budgets import Device
from finback.stage.footprint import StageFootprint
from finback.weights.checkpoint import Checkpoint


@dataclass(frozen=True)
class Part:
    """One stage's layers on its device."""

    checkpoint: Checkpoint
    device: Device
    layers: range
    head: bool
    roundings: bool

    @property
    def embedding(self) -> bool:
        return self.layers.start == 0

    @cached_property
    def footprint(self) -> StageFootprint:
        return StageFootprint(
            checkpoint=self.checkpoint,
            backend=self.device.backend,
            layers=self.layers,
            embedding=self.embedding,
            head=self.head,
            roundings=self.roundings,
        )

    @cached_property
    def file_bytes(self) -> int:
        return self.footprint.weights()

    @cached_property
    def assembled_bytes(self) -> int:
        """The size of the tensors that are not in place, and so cannot be mapped."""
        return sum(each.nbytes for each in self.footprint.tensors() if not each.in_place)

    @cached_property
    def max_cold(self) -> int:
        """The most cold experts in a layer, or 0 if offloading that many would save nothing."""
        config = self.checkpoint.config
        most = config.experts - config.experts_used  # one token's experts stay hot
        if not self.device.can_be_hybrid:
            return 0
        return most if self.footprint.weights(most * len(self.layers)) < self.file_bytes else 0

    def weights(self, cold: int = 0) -> int:
        if self.device.gpu is None:
            return self.assembled_bytes  # mapped weights can be evicted, so they need no budget
        return self.footprint.weights(cold) if cold else self.file_bytes

    def working(self, capacity: Capacity) -> int:
        """The bytes besides the weights: the KV cache and the scratch."""
        return self.footprint.kv_cache(capacity) + self.footprint.scratch(capacity)


@dataclass(frozen=True)
class Load:
    """All of the parts on one device, which share its budget."""

    device: Device
    parts: Sequence[Part]

    @cached_property
    def whole_weights(self) -> int:
        return sum(part.weights() for part in self.parts)

    @cached_property
    def min_weights(self) -> int:
        return sum(part.weights(part.max_cold * len(part.layers)) for part in self.parts)

    def room(self, capacity: Capacity) -> int:
        """What state and scratch leave for weights."""
        return self.device.budget - sum(part.working(capacity) for part in self.parts)

    def shortfall(self, capacity: Capacity) -> int:
        """Above 0 if it does not fit even with as many cold experts as there can be."""
        return self.min_weights - self.room(capacity)

    def cold_experts(self, capacity: Capacity) -> list[int]:
        """For each part, the fewest with which the device fits. There must be no shortfall."""
        room = self.room(capacity)
        if self.whole_weights <= room:
            return [0] * len(self.parts)

        def fits(cold: int) -> bool:
            return sum(map(Part.weights, self.parts, self._deal(cold))) <= room

        # The staging areas grow in steps, each time that every layer has given up an expert.
        # So find that number of rounds first, and then how much of the last one is needed.
        layers = sum(self._layer_counts)
        rounds = bisect.bisect_left(
            range(max(part.max_cold for part in self.parts)), True, key=lambda n: fits(n * layers)
        )
        last_round = range((rounds - 1) * layers + 1, rounds * layers)
        return self._deal(last_round.start + bisect.bisect_left(last_round, True, key=fits))

    @property
    def _layer_counts(self) -> list[int]:
        return [len(part.layers) if part.max_cold else 0 for part in self.parts]

    def _deal(self, cold: int) -> list[int]:
        each, extra = divmod(cold, sum(self._layer_counts))
        dealt = []
        for count in self._layer_counts:
            dealt.append(each * count + min(extra, count))
            extra = max(extra - count, 0)
        return dealt


def group_by_device(parts: Sequence[Part]) -> list[Load]:
    devices = dict.fromkeys(part.device for part in parts)
    return [Load(device, [part for part in parts if part.device == device]) for device in devices]
