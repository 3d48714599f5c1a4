"""The memory that a cut's stages need on each device, and how many experts must be offloaded."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from finback.core.placement import Capacity, Shard
from finback.planner.memory.budgets import DeviceBudget
from finback.planner.memory.transit import Transit
from finback.stage.footprint import StageFootprint
from finback.stage.offload.footprint import spread_evenly
from finback.weights.checkpoint import Checkpoint


@dataclass(frozen=True)
class StageDemand:
    """A candidate stage, and the bytes that it would take of its device's budget."""

    checkpoint: Checkpoint
    device: DeviceBudget
    layers: range
    head: bool
    roundings: bool
    prompt_graphs: bool = False
    host_embedding: bool = False  # as in `StageFootprint`

    @property
    def embedding(self) -> bool:
        return self.layers.start == 0

    @property
    def followers(self) -> tuple[str, ...]:
        """The other ranks' devices. A head without layers is too little work to divide."""
        return self.device.followers if self.layers else ()

    @cached_property
    def footprint(self) -> StageFootprint:
        return StageFootprint(
            checkpoint=self.checkpoint,
            backend=self.device.backend,
            layers=self.layers,
            embedding=self.embedding,
            head=self.head,
            roundings=self.roundings,
            host_embedding=self.host_embedding,
            shard=Shard(0, 1 + len(self.followers)),
        )

    @cached_property
    def file_bytes(self) -> int:
        """The size of all the stage's weights, as they are stored."""
        return self.footprint.weights()

    @cached_property
    def assembled_bytes(self) -> int:
        """The size of the tensors that must be assembled at load, and so cannot be mapped."""
        return sum(each.nbytes for each in self.footprint.tensors() if not each.in_place)

    @cached_property
    def max_cold(self) -> list[int]:
        """The most cold experts in each layer. It is empty if offloading would save nothing."""
        cold = list(self.checkpoint.config.expert_counts(self.layers))
        if not self.device.can_offload:
            return []
        return cold if self.footprint.weights(sum(cold)) < self.file_bytes else []

    def weights(self, cold: int = 0, capacity: Capacity | None = None) -> int:
        """Return the bytes of weights on the device, with `cold` routed experts offloaded.

        With a `capacity`, it leaves out the hot experts whose memory the largest step borrows.
        """
        if self.device.gpu is None:
            return self.assembled_bytes  # mapped weights can be evicted, so they need no budget
        return self.footprint.weights(cold, capacity)

    def working_bytes(self, capacity: Capacity) -> int:
        """Return the bytes besides the weights: the KV cache and the scratch."""
        return self.footprint.kv_cache(capacity) + self.scratch(capacity)

    def scratch(self, capacity: Capacity) -> int:
        """Return the bytes that steps allocate, with any CUDA graphs of short prompts."""
        graphs = self.footprint.prompt_graphs(capacity) if self.prompt_graphs else 0
        return self.footprint.scratch(capacity) + graphs


@dataclass(frozen=True)
class DeviceDemand:
    """All the candidate stages on one device, which share its budget."""

    device: DeviceBudget
    stages: Sequence[StageDemand]
    transit: Transit  # of the whole node

    @cached_property
    def resident_weights(self) -> int:
        """The bytes of weights on the device when no expert is offloaded."""
        return sum(stage.weights() for stage in self.stages)

    @cached_property
    def min_weights(self) -> int:
        """The bytes of weights on the device when as many experts as possible are offloaded."""
        return sum(stage.weights(sum(stage.max_cold)) for stage in self.stages)

    def working_bytes(self, capacity: Capacity) -> int:
        """Return the bytes of the stages' KV cache and scratch."""
        return sum(stage.working_bytes(capacity) for stage in self.stages)

    def transit_bytes(self, capacity: Capacity) -> int:
        """Return what chunks between nodes take from a device whose memory is the host's."""
        shares_ram = self.device.gpu is None or self.device.unified
        return self.transit.bytes(capacity) if shares_ram else 0

    def room(self, capacity: Capacity) -> int:
        """Return the bytes that are left for weights."""
        return self.device.budget - self.working_bytes(capacity) - self.transit_bytes(capacity)

    def with_prompt_graphs(self, capacity: Capacity) -> "DeviceDemand":
        """Add the CUDA graphs of short prompts to every stage, if they fit beside all experts."""
        needed = sum(stage.footprint.prompt_graphs(capacity) for stage in self.stages)
        if self.device.gpu is None or not needed:
            return self
        larger = replace(self, stages=[replace(stage, prompt_graphs=True) for stage in self.stages])
        return larger if self.resident_weights <= larger.room(capacity) else self

    def shortfall(self, capacity: Capacity) -> int:
        """Return the bytes lacking with the most experts offloaded. It is 0 or less if they fit."""
        return self.min_weights - self.room(capacity)

    def cold_experts(self, capacity: Capacity) -> list[int]:
        """Return the fewest experts that each stage must offload. There must be no shortfall."""
        room = self.room(capacity)
        if self.resident_weights <= room:
            return [0] * len(self.stages)

        def fits(cold: int) -> bool:
            pairs = zip(self.stages, self._spread_evenly(cold), strict=True)
            return sum(stage.weights(count, capacity) for stage, count in pairs) <= room

        return self._spread_evenly(bisect.bisect_left(range(sum(self._max_cold)), True, key=fits))

    @cached_property
    def _max_cold(self) -> list[int]:
        """The most cold experts in each layer of the stages that can offload."""
        return [limit for stage in self.stages for limit in stage.max_cold]

    def _spread_evenly(self, cold: int) -> list[int]:
        """Spread `cold` experts over the layers, earlier ones first, and sum them by stage."""
        by_layer = iter(spread_evenly(cold, self._max_cold))
        return [sum(itertools.islice(by_layer, len(stage.max_cold))) for stage in self.stages]


def group_by_device(stages: Sequence[StageDemand], transit: Transit) -> list[DeviceDemand]:
    """Group the stages by their device, in the order in which the devices first appear."""
    devices = dict.fromkeys(stage.device for stage in stages)
    return [
        DeviceDemand(device, [stage for stage in stages if stage.device == device], transit)
        for device in devices
    ]
