"""The time that one stage takes for a decoded token or a chunk of a prompt, by what it waits for.

It reads only the placement's own counts of hot, cold and disk experts. Every layer counts as an
average one, so that like devices cost the same on any cut.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

from finback.core.placement import StagePlacement
from finback.planner.memory.pinning import routed_bytes
from finback.planner.report import calibration
from finback.planner.report.rank_time import busiest_share, exchange_seconds
from finback.planner.report.rates import Rates
from finback.stage.offload.footprint import MIN_FETCH_ALL_TOKENS
from finback.weights.checkpoint import Checkpoint
from finback.weights.schema import ENGRAM_TABLE, layer_prefix
from finback.weights.shards import is_divided

Resource = Literal["gpu", "bus", "page_cache", "disk", "cpu", "network", "exchange"]
Times = dict[Resource, float]
"""Seconds that add up. Of resources that work at once, the slowest has all of that time."""


@dataclass(frozen=True, kw_only=True)
class Workload:
    """The sizes of a model's average layer, and of its head."""

    dense_bytes: float
    routed_bytes: float
    used: float  # the fraction of the routed experts that one token uses
    flops: float  # of one token's products with weights
    head_bytes: int
    hidden_size: int
    experts_used: int
    # The parts of `dense_bytes` and `flops` that every rank of a tensor split repeats.
    undivided_bytes: float
    undivided_flops: float
    # By each layer that reads an Engram table: the rows that a token reads, and the table's size.
    tables: Mapping[int, tuple[int, int]]

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Workload":
        config = checkpoint.config
        every = range(config.layers)
        used = config.experts_used * config.layers / sum(config.expert_counts())
        routed = routed_bytes(checkpoint, every)
        weights = sum(
            math.prod(tensor.shape) * (used if "_exps." in tensor.name else 1)
            for tensor in checkpoint.layer_tensors
            if tensor.format.name != "I32"
        )
        head = checkpoint.require(range(0), embedding=False, head=True)
        undivided = [tensor for tensor in checkpoint.layer_tensors if not is_divided(tensor.name)]
        matrices = [tensor for tensor in undivided if tensor.format.name != "I32"]
        return cls(
            dense_bytes=(checkpoint.layer_bytes - routed) / config.layers,
            routed_bytes=routed / config.layers,
            used=used,
            flops=2 * weights / config.layers,
            head_bytes=sum(tensor.nbytes for tensor in head),
            hidden_size=config.hidden_size,
            experts_used=config.experts_used,
            undivided_bytes=sum(tensor.nbytes for tensor in undivided) / config.layers,
            undivided_flops=2 * sum(math.prod(tensor.shape) for tensor in matrices) / config.layers,
            tables={
                table.layer: (len(table.primes), stored.nbytes)
                for table in (config.engram.tables if config.engram else ())
                if (stored := checkpoint.tensors.get(layer_prefix(table.layer) + ENGRAM_TABLE))
            },
        )

    def of_rank(self, ranks: int) -> "Workload":
        """Return the sizes of an average rank's shard, in a stage that spans so many devices."""
        return replace(
            self,
            dense_bytes=self.undivided_bytes + (self.dense_bytes - self.undivided_bytes) / ranks,
            routed_bytes=self.routed_bytes / ranks,
            flops=self.undivided_flops + (self.flops - self.undivided_flops) / ranks,
            head_bytes=self.head_bytes // ranks,
        )

    def disk_rows(self, stage: StagePlacement) -> list[int]:
        """Return the rows that a token reads of each table that a stage leaves on the disk."""
        own = [table for layer, table in self.tables.items() if layer in stage.layers]
        return [] if stage.engram_bytes >= sum(size for _, size in own) else [n for n, _ in own]

    def token_bytes(self, stage: StagePlacement) -> float:
        """Return the bytes of weights that a decoded token waits for in a stage.

        In a tensor split, those of each layer's busiest rank count.
        """
        ranks = len(stage.devices)
        routed = self.used * self.routed_bytes * busiest_share(self.experts_used, ranks)
        shard = self.of_rank(ranks)
        return len(stage.layers) * (shard.dense_bytes + routed) + stage.head * shard.head_bytes


@dataclass(frozen=True, kw_only=True)
class _Layers:
    """Layers whose cold experts come the same way, and where those are, as fractions of all."""

    count: int
    cold: float
    disk: float
    pinned: bool


def decode_times(work: Workload, rates: Rates, stage: StagePlacement) -> Times:
    """Estimate the time of one decoded token, which waits for each of its misses."""
    times: Times = defaultdict(float)
    reading = work.token_bytes(stage) / (calibration.BANDWIDTH_REACHED * rates.memory)
    times["gpu"] = reading + rates.kernels.layer_seconds * len(stage.layers)
    times |= _exchanges(work, rates, stage, 1)
    if rows := work.disk_rows(stage):
        times["disk"] += len(rows) * calibration.ROW_WAIT_SECONDS
    for layers in _offloaded(stage):
        wanted = layers.count * work.used * work.routed_bytes
        missed, from_disk = wanted * _least_used(layers.cold), wanted * _least_used(layers.disk)
        times["disk"] += from_disk / rates.disk
        moving: Times = {"bus": missed / rates.bus}
        if not layers.pinned:
            times["page_cache"] += (missed - from_disk) / calibration.PAGE_CACHE_BANDWIDTH
        elif stage.cpu_assists:
            shared = missed / (rates.bus + rates.cpu) + layers.count * calibration.SHARING_SECONDS
            moving = {"bus" if rates.bus >= rates.cpu else "cpu": min(shared, moving["bus"])}
        for resource, seconds in moving.items():
            times[resource] += seconds
    return times


def chunk_times(work: Workload, rates: Rates, stage: StagePlacement, tokens: float) -> Times:
    """Estimate the time of one chunk of a prompt, which fetches each cold expert that it uses."""
    work = work.of_rank(len(stage.devices))
    touched = work.routed_bytes * (1 - (1 - work.used) ** tokens)
    reading = (work.dense_bytes + touched) / (calibration.BANDWIDTH_REACHED * rates.memory)
    layer_seconds = reading + tokens * work.flops / (rates.kernels.flops_reached * rates.flops)
    times: Times = defaultdict(float)
    times["gpu"] = len(stage.layers) * layer_seconds
    times |= _exchanges(work, rates, stage, tokens)
    if rows := work.disk_rows(stage):  # as if no n-gram came twice
        reads = tokens * sum(rows) * len(stage.devices)
        times["disk"] += reads * calibration.ROW_READ_BYTES / rates.disk
    for layers in _offloaded(stage):
        cold, from_disk = (layers.count * touched * part for part in (layers.cold, layers.disk))
        crossing = cold / (calibration.BUS_REACHED * rates.bus)
        fetches: Times = {"bus": crossing, "disk": from_disk / rates.disk}
        if not layers.pinned:  # each group is read, and only then fetched
            fetches["page_cache"] = (cold - from_disk) / calibration.PAGE_CACHE_BANDWIDTH
            fetches[slowest(fetches)] = sum(fetches.values())
        limit, computing = slowest(fetches), layers.count * layer_seconds
        if tokens < MIN_FETCH_ALL_TOKENS:  # it fetches only once it has routed
            times[limit] += fetches[limit]
        elif fetches[limit] > computing:
            times[limit] += fetches[limit]
            times["gpu"] -= computing
    return times


def slowest(times: Times) -> Resource:
    return max(times, key=times.__getitem__)


def _exchanges(work: Workload, rates: Rates, stage: StagePlacement, tokens: float) -> Times:
    if not stage.followers:
        return {}
    seconds = exchange_seconds(len(stage.devices), tokens, work.hidden_size, rates.bus)
    return {"exchange": len(stage.layers) * seconds}


def _offloaded(stage: StagePlacement) -> list[_Layers]:
    """Group a stage's layers. If some are not pinned, the experts on the disk are theirs."""
    if not stage.hybrid:
        return []
    experts, layers = stage.hot_experts + stage.cold_experts, len(stage.layers)
    cold, disk = stage.cold_experts / experts, stage.disk_experts / experts
    if not (unpinned := stage.unpinned_layers):
        return [_Layers(count=layers, cold=cold, disk=disk, pinned=True)]
    return [
        _Layers(count=layers - unpinned, cold=cold, disk=0, pinned=True),
        _Layers(count=unpinned, cold=cold, disk=min(disk * layers / unpinned, cold), pinned=False),
    ]


def _least_used(fraction: float) -> float:
    """Return the share of a layer's choices that go to this fraction of its experts, the rarest."""
    others = 1 - fraction
    (x0, y0), (x1, y1) = next(
        pair for pair in pairwise(calibration.ROUTING) if others <= pair[1][0]
    )
    return (1 - y1) + (y1 - y0) * (x1 - others) / (x1 - x0)
