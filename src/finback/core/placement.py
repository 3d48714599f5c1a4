"""Where each layer runs, as plain data."""

from __future__ import annotations

import json
import operator
from collections.abc import Mapping
from dataclasses import astuple, dataclass, field
from typing import Literal

BackendName = Literal["reference", "triton", "cpu"]
ColdExperts = Literal["gpu", "cpu"]
Graphs = Literal["on", "checked", "off"]  # "checked" compares each with its launches, at load
# The GPU's own kernels; those for any GPU of its vendor; those for any GPU at all.
KernelSet = Literal["native", "generic", "portable"]
Mode = Literal["monolithic", "hybrid", "split"]

LOCAL = "local"  # the name of the node that runs the engine


@dataclass(frozen=True)
class LayerRange:
    """The consecutive layers that one node runs, and whether it has the output head.

    Only a coordinator can have the head without the last layer.
    """

    start: int
    stop: int
    head: bool

    @property
    def layers(self) -> range:
        return range(self.start, self.stop)

    def __str__(self) -> str:
        layers = f"{self.start}:{self.stop - 1}"
        return f"{layers} and output" if self.head else layers


@dataclass(frozen=True)
class Shard:
    """One rank's place among the ranks that a tensor split divides a stage between."""

    rank: int
    ranks: int

    def of(self, count: int) -> range:
        """Its consecutive part of so many things. No rank's part is larger than the first's."""
        return range(*(-(-count * rank // self.ranks) for rank in (self.rank, self.rank + 1)))


WHOLE = Shard(0, 1)


@dataclass(frozen=True, kw_only=True)
class Capacity:
    """The sizes that the engine schedules within and every stage allocates for."""

    ctx: int  # the longest sequence
    chunk: int  # the most tokens in a step, and so the size of chunked prefill
    slots: int  # the most sequences running at once
    pages: int  # of the paged KV cache, which all sequences share; at least `ctx` tokens
    prompt_steps: int = 0  # in a cluster, the most that are in flight; 0 outside one

    def covers(self, other: Capacity) -> bool:
        """Return whether each of these sizes is at least as large as the other's."""
        return all(map(operator.ge, astuple(self), astuple(other)))


@dataclass(frozen=True)
class KernelChoice:
    """The kernels that a GPU runs, and the launch settings that `finback tune` chose for them."""

    kernels: KernelSet = "native"
    settings: Mapping[str, Mapping[str, int]] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"the {'tuned ' if self.settings else ''}{self.kernels} kernels"


@dataclass(frozen=True, kw_only=True)
class StagePlacement:
    """One pipeline-parallel stage: its layers, its device and the memory planned for it."""

    device: str  # as torch spells it: "cpu", or "cuda:N" for either vendor
    layers: range  # empty where a coordinator runs only the head
    embedding: bool
    head: bool
    backend: BackendName
    bytes: int  # the planned peak: weights, KV cache and scratch
    budget: int  # of the device, which stages on the same device share
    node: str = LOCAL
    device_name: str = ""  # a GPU's product name
    # In a tensor split, the devices of the other ranks. `bytes` and `budget` are then for each.
    followers: tuple[str, ...] = ()

    # Routed experts are hot on the device, or cold: offloaded to host memory. The counts are over
    # all layers. Cold ones are spread evenly, with earlier layers taking the remainder. Which
    # experts are hot changes with use, and a prompt borrows the memory of some while it runs.
    hot_experts: int = 0
    cold_experts: int = 0
    disk_experts: int = 0  # those of the cold ones that RAM does not hold
    pinned_bytes: int = 0  # host memory that may be pinned, for routed experts
    unpinned_layers: int = 0  # layers whose cold experts are read through the page cache instead
    pin_copies: bool = True  # whether RAM has room for copies, should the file refuse pinning
    direct_reads: bool = False  # whether experts that are not pinned bypass the page cache
    whole_layer_staging: bool = True  # if not, a prompt borrows fewer hot slots, which spares RAM
    host_embedding: bool = False  # whether a hybrid reads the embedding's rows over the bus
    prompt_graphs: bool = False  # whether short prompts replay CUDA graphs too, which takes memory
    cpu_assists: bool = False  # whether the CPU computes some of the misses
    exact_assist: bool = True  # whether it does so only where it has the GPU's bits
    engram_bytes: int = 0  # of host memory: for its Engram tables, or if less a cache of their rows
    transit_bytes: int = 0  # of host memory, on a node's first stage: for chunks between nodes

    graphs: Graphs = "on"  # whether steps replay CUDA graphs, if the backend can capture them
    kernels: KernelSet = "native"
    tuned: str = "{}"  # `KernelChoice.settings` as JSON, since only flat fields cross a link

    @property
    def kernel_choice(self) -> KernelChoice:
        return KernelChoice(self.kernels, json.loads(self.tuned))

    @property
    def devices(self) -> tuple[str, ...]:
        """The device of each of its ranks."""
        return (self.device, *self.followers)

    @property
    def hybrid(self) -> bool:
        """Whether the stage offloads any experts to host memory."""
        return self.cold_experts > 0

    @property
    def label(self) -> str:
        devices = "+".join(self.devices)
        return devices if self.node == LOCAL else f"{self.node}/{devices}"


@dataclass(frozen=True, kw_only=True)
class Placement:
    """A whole model's plan: its stages in order, their common sizes, and the reason for it."""

    stages: tuple[StagePlacement, ...]
    capacity: Capacity
    reason: str
    cache_bytes: int | None = None  # of the engine's host RAM for the prefix cache; None: no cache

    @property
    def mode(self) -> Mode:
        if len(self.stages) > 1 or self.stages[0].followers:
            return "split"
        return "hybrid" if self.stages[0].hybrid else "monolithic"


@dataclass(frozen=True)
class ExpertReport:
    """Where routed experts are, and how often a decode step found its experts on the device."""

    hot: int = 0
    cold: int = 0
    hits: int = 0
    misses: int = 0
    on_cpu: int = 0  # the misses that the CPU computed
    from_disk: int = 0  # those that RAM did not hold

    def __add__(self, other: ExpertReport) -> ExpertReport:
        return ExpertReport(*map(operator.add, astuple(self), astuple(other)))

    @property
    def hit_rate(self) -> float | None:
        """The fraction of lookups that found the expert on the device, or None before any."""
        lookups = self.hits + self.misses
        return self.hits / lookups if lookups else None

    def __str__(self) -> str:
        rate = "" if self.hit_rate is None else f", hit rate {self.hit_rate:.1%}"
        parts = {"computed by the CPU": self.on_cpu, "read from the file": self.from_disk}
        shares = (f", {n / self.misses:.1%} of misses {how}" for how, n in parts.items() if n)
        return f"{self.hot:,} hot, {self.cold:,} cold{rate}{''.join(shares)}"
