"""Plans one node: from a checkpoint's header, the hardware and the options to a `Placement`.

Three choices follow one another: the devices, the *cut* of the layers into pipeline-parallel
stages, and how many routed experts each stage offloads to host memory. A stage that offloads any is
*hybrid*, and one that offloads none is *resident*. Resident stages are preferred, even if the
default sizes must shrink for that. What a resident GPU has left goes first to the CUDA graphs of
short prompts, and then to the KV cache's pool. Planning is a pure function.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fractions import Fraction

from finback.core.batch import pages_for
from finback.core.errors import DeviceError, OptionError
from finback.core.placement import Capacity, LayerRange, Placement, Shard, StagePlacement
from finback.core.units import GIB, format_bytes
from finback.hardware.devices import Hardware
from finback.model.cuts import cut_bytes
from finback.planner import cuts, tensor_split
from finback.planner.memory import pinning
from finback.planner.memory.budgets import DeviceBudget, budget_devices, host_budget
from finback.planner.memory.capacity import (
    MIN_DEFAULT_CHUNK,
    DefaultSizes,
    choose_capacity,
    grow_chunk,
)
from finback.planner.memory.demand import DeviceDemand, StageDemand, group_by_device
from finback.planner.memory.engram import with_engram_memory
from finback.planner.memory.pool import with_spare_pages
from finback.planner.memory.prefix_cache import cache_bytes
from finback.planner.memory.transit import Transit
from finback.planner.options import Options
from finback.planner.report import explain
from finback.stage.footprint import StageFootprint
from finback.weights.checkpoint import Checkpoint
from finback.weights.formats import FLOAT_FORMATS
from finback.weights.shards import shard_tensor

GPU_DEFAULTS = DefaultSizes(chunk=8192, slots=32)
CPU_DEFAULTS = DefaultSizes(chunk=512, slots=8)
HYBRID_SLOTS = 8

# Prefill copies every cold expert to the GPU once a chunk, so a hybrid wants a large chunk.
SMALL_HYBRID_CHUNK = 4096
TINY_HYBRID_CHUNK = 3072  # rather than go below it, the default context gives way to this one:
SMALL_HYBRID_CTX = 65536
MIN_PINNED_FOR_EMBEDDING = 8 * GIB  # a lower --pinned-ram suggests a driver that pins little


def plan(
    checkpoint: Checkpoint,
    hardware: Hardware,
    options: Options,
    layer_range: LayerRange | None = None,
    capacity: Capacity | None = None,
    *,
    prompt_steps: int = 0,
) -> Placement:
    """Place a model, or a cluster node's `layer_range` within the agreed `capacity`.

    A node that is to offer a capacity is told only its cluster's `prompt_steps`.
    """
    config = checkpoint.config
    if capacity:
        options = replace(
            options, ctx=capacity.ctx, chunk=capacity.chunk, max_streams=capacity.slots
        )
    if options.ctx and options.ctx > config.max_context:
        raise OptionError(
            f"ctx is {options.ctx:,}, and this model's context is at most "
            f"{config.max_context:,} tokens."
        )
    layer_range = layer_range or LayerRange(0, config.layers, True)
    planner = _Planner(checkpoint, hardware, options, layer_range, capacity, prompt_steps)
    if named := options.named_devices:
        placement = planner.on_named(named)
    elif options.ranks > 1:
        placement = planner.on_groups()
    elif hardware.gpus:
        placement = planner.on_best_gpus()
    else:
        why = "There is no GPU, so the model runs on the CPU."
        placement = planner.on_devices(planner.devices(["cpu"]), why)
    placement = with_engram_memory(checkpoint, placement, hardware, options)
    cache = cache_bytes(checkpoint, placement.stages, hardware, options)
    stages = pinning.with_page_cache(checkpoint, placement.stages, hardware, options, cache or 0)
    if not options.graphs:
        stages = tuple(replace(stage, graphs="off") for stage in stages)
    return replace(placement, stages=stages, cache_bytes=cache)


@dataclass(frozen=True)
class _Planner:
    """The search for one node's placement. `agreed` holds sizes that a cluster has fixed."""

    checkpoint: Checkpoint
    hardware: Hardware
    options: Options
    layer_range: LayerRange
    agreed: Capacity | None
    prompt_steps: int

    def devices(self, names: Sequence[str]) -> list[DeviceBudget]:
        """Return a budget for each device, or in a tensor split for each stage's devices."""
        devices, ranks = budget_devices(names, self.hardware, self.options), self.options.ranks
        return tensor_split.group_devices(self.checkpoint, devices, ranks) if ranks > 1 else devices

    def on_named(self, names: Sequence[str]) -> Placement:
        """Place the model on the devices that the user named, in their order."""
        devices = self.devices(names)
        if len(devices) == 1:
            return self.on_devices(devices, f"{devices[0].label} was named.")
        basis = "--split" if self.options.shares else "their memory"
        return self.on_devices(devices, f"The layers are split over the devices named, by {basis}.")

    def on_groups(self) -> Placement:
        """Place a tensor split on one group if that has room for the whole model, else on all."""
        ranks = self.options.ranks
        names = tensor_split.default_devices(self.hardware, ranks)
        names = names[: ranks * len(self.layer_range.layers)]
        why = f"{ranks} devices share every layer."
        if len(names) == ranks:
            return self.on_devices(self.devices(names), why)
        groups = self.devices(names)
        if self._shares_model and (placement := self._spread(groups, why)):
            return placement
        if alone := self._resident(self.devices(names[:ranks]), why):
            return alone if self._has_full_sizes(alone) else self._spread(groups, why) or alone
        return self.on_devices(groups, why)

    def on_best_gpus(self) -> Placement:
        """Place the model on one GPU that holds it, else on several, else on one with offload.

        A cluster's node uses all of its like GPUs. The CPU is never a fallback for GPUs that are
        too small.
        """
        alone = {gpu: self.devices([gpu.device])[0] for gpu in self.hardware.gpus}
        # An integrated GPU may have more memory than a card beside it, but is slower.
        ranked = sorted(alone, key=lambda gpu: (gpu.integrated, -alone[gpu].budget))
        best = ranked[0]
        # A cluster was made for its memory, and the node with the least sets every node's pool.
        twins = [
            gpu
            for gpu in ranked[: len(self.layer_range.layers)]
            if gpu.name == best.name and 2 * alone[gpu].budget > alone[best].budget
        ]
        if self._shares_model and len(twins) > 1:
            why = f"The node's layers are split over its {len(twins)} like GPUs."
            if placement := self._spread([alone[gpu] for gpu in alone if gpu in twins], why):
                return placement
        only = "is the only GPU" if len(ranked) == 1 else None
        for gpu in ranked:
            why = f"{gpu.label} {only or 'is the best GPU that holds the model'}."
            if placement := self._resident([alone[gpu]], why):
                return placement

        # Try all GPUs of the best kind, less any so small that it would fail or slow the others.
        alike = [gpu for gpu in ranked if gpu.integrated == best.integrated]
        fallbacks = []
        for count in range(min(len(alike), len(self.layer_range.layers)), 1, -1):
            names = [gpu.device for gpu in self.hardware.gpus if gpu in alike[:count]]
            why = f"No GPU holds the model, so the layers are split over {count}, by memory."
            with suppress(DeviceError):
                placement = self.on_devices(self.devices(names), why)
                if self._prefills_well(placement):
                    return placement
                fallbacks.append(placement)
        try:
            why = f"{best.label} {only or 'is the best GPU, and a split would be slower'}."
            fallbacks.append(self._hybrid([alone[best]], why))
        except DeviceError:
            if not fallbacks:
                raise
        return max(fallbacks, key=lambda placement: placement.capacity.chunk)

    @property
    def _shares_model(self) -> bool:
        """Whether other nodes hold some of the layers."""
        return len(self.layer_range.layers) < self.checkpoint.config.layers

    def _spread(self, devices: Sequence[DeviceBudget], why: str) -> Placement | None:
        """Return a placement without offload on more devices than the layers may need, or None."""
        try:
            return self._resident(devices, why)
        except OptionError:  # a drafter leaves too few layers to go round
            return None

    def _has_full_sizes(self, placement: Placement) -> bool:
        """Return whether more memory would give a GPU's placement nothing."""
        full = self._capacity(GPU_DEFAULTS, lambda _: True)
        if not (self.agreed or self.options.pool_tokens):
            full = replace(full, pages=full.slots * full.pages)
        return placement.capacity.covers(full)

    def _prefills_well(self, placement: Placement) -> bool:
        """Return whether a placement is resident, or has a chunk large enough for offload."""
        hybrid = any(stage.hybrid for stage in placement.stages)
        return not hybrid or placement.capacity.chunk >= (self.options.chunk or SMALL_HYBRID_CHUNK)

    def on_devices(self, devices: Sequence[DeviceBudget], why: str) -> Placement:
        """Place the model on exactly these devices, offloading experts only if it must."""
        return self._resident(devices, why) or self._hybrid(devices, why)

    def _resident(self, devices: Sequence[DeviceBudget], why: str) -> Placement | None:
        """Return a placement without offload, on the cut that allows the largest sizes, or None."""
        defaults = self._defaults(devices)
        found = []
        for demands in self._cuts(devices):

            def fits(capacity: Capacity, demands: list[DeviceDemand] = demands) -> bool:
                return all(demand.resident_weights <= demand.room(capacity) for demand in demands)

            capacity = self._capacity(defaults, fits)
            if fits(capacity):
                found.append((capacity, demands))
        if not found:
            return None
        capacity, demands = max(found, key=lambda each: (each[0].ctx, each[0].slots, each[0].chunk))
        demands = self._with_prompt_graphs(demands, capacity)
        if not (self.agreed or self.options.pool_tokens):
            capacity = with_spare_pages(demands, capacity)
        return self._finish(demands, capacity, why)

    def _hybrid(self, devices: Sequence[DeviceBudget], why: str) -> Placement:
        """Return a placement with expert offload, or raise a `DeviceError` if none fits.

        Spare memory goes to hot experts, so by default the KV cache's pool holds one context.
        """
        defaults = replace(self._defaults(devices), slots=HYBRID_SLOTS)
        refusals = []
        for demands in self._cuts(devices):
            capacity = self._hybrid_capacity(demands, defaults)
            fullest = max(demands, key=lambda demand: demand.shortfall(capacity))
            if fullest.shortfall(capacity) > 0:
                refusals.append((fullest, capacity))
                continue
            # Some GPUs may still hold their layers whole.
            return self._finish(self._with_prompt_graphs(demands, capacity), capacity, why)
        demand, capacity = min(refusals, key=lambda each: each[0].shortfall(each[1]))
        raise DeviceError(explain.refusal(demand, capacity, self.options))

    def _with_prompt_graphs(
        self, demands: list[DeviceDemand], capacity: Capacity
    ) -> list[DeviceDemand]:
        wanted = self.options.graphs
        return [each.with_prompt_graphs(capacity) if wanted else each for each in demands]

    def _hybrid_capacity(self, demands: list[DeviceDemand], defaults: DefaultSizes) -> Capacity:
        def fits(capacity: Capacity) -> bool:
            return all(demand.shortfall(capacity) <= 0 for demand in demands)

        options, capacity = self.options, self._capacity(defaults, fits)
        if self.agreed or options.chunk or capacity.chunk >= SMALL_HYBRID_CHUNK:
            return capacity
        # Prefill is now bound by the bus, so its speed is in proportion to the chunk.
        if capacity.chunk < TINY_HYBRID_CHUNK and not options.ctx:
            capacity = choose_capacity(options, defaults, min(capacity.ctx, SMALL_HYBRID_CTX), fits)
        return grow_chunk(capacity, min(defaults.chunk, capacity.slots * capacity.ctx), fits)

    def _defaults(self, devices: Sequence[DeviceBudget]) -> DefaultSizes:
        """Return the default sizes, with a chunk that the host has room for between nodes."""
        sizes = GPU_DEFAULTS if all(device.gpu for device in devices) else CPU_DEFAULTS
        sizes = replace(sizes, prompt_steps=self.prompt_steps)
        transit = self._transit(devices)
        while sizes.chunk > MIN_DEFAULT_CHUNK:
            if transit.is_modest(self._capacity(sizes, lambda _: True)):
                break
            sizes = replace(sizes, chunk=sizes.chunk // 2)
        return sizes

    def _transit(self, devices: Sequence[DeviceBudget]) -> Transit:
        return Transit.of(
            self.checkpoint.config, self.layer_range, self.options, self.hardware, devices
        )

    def _capacity(self, defaults: DefaultSizes, fits: Callable[[Capacity], bool]) -> Capacity:
        max_context = self.checkpoint.config.max_context
        return self.agreed or choose_capacity(self.options, defaults, max_context, fits)

    def _cuts(self, devices: Sequence[DeviceBudget]) -> list[list[DeviceDemand]]:
        """Return the cuts to try, the preferred one first, each as its demand on every device."""
        layers = len(self.layer_range.layers)
        if len(devices) > layers:
            raise OptionError(f"{len(devices)} devices were named for only {layers} layers.")
        if fractions := self.options.shares:
            choices = [cuts.by_fractions(layers, fractions)]
            for device, assigned in zip(devices, choices[0], strict=True):
                if not assigned:
                    raise OptionError(f"--split gives {device.name} none of the {layers} layers.")
        else:
            budgets = [Fraction(max(device.budget, 1), devices.count(device)) for device in devices]
            choices = [cuts.none_empty(cuts.by_fractions(layers, budgets))]
            if len(devices) > 1:
                by_room = self._cut_by_room(devices, budgets)
                if by_room != choices[0]:
                    choices.append(by_room)
                carried = [cut_bytes(self.checkpoint.config, n) for n in self.layer_range.layers]
                lightest = cuts.lightest(choices[0], budgets, carried)
                if lightest != choices[0]:
                    choices.insert(0, lightest)
        transit = self._transit(devices)
        return [
            group_by_device(self._stage_demands(devices, self._keep_taps_with_head(cut)), transit)
            for cut in choices
        ]

    def _keep_taps_with_head(self, cut: list[range]) -> list[range]:
        """Move a cut so that the layers which a drafter reads are in the stage with the head.

        A cut that the user named is never moved, and is refused if it separates them.
        """
        drafter, layer_range = self.checkpoint.drafter, self.layer_range
        if not (drafter and drafter.design.taps):
            return cut
        first, end = drafter.design.taps[0], self.checkpoint.config.layers
        if not layer_range.head and layer_range.stop <= first:
            return cut
        moved = cuts.last_from(cut, first - layer_range.start)
        if not (layer_range.head and layer_range.start <= first and layer_range.stop == end):
            cause = f"a node has layers {layer_range}"
        elif moved != cut and self.options.shares:
            cause = f"--split starts the last device at layer {layer_range.start + cut[-1].start}"
        elif not all(moved):
            cause = f"that leaves too few for {len(cut)} devices"
        else:
            return moved
        raise OptionError(
            f"The drafter reads layers {', '.join(map(str, drafter.design.taps))}, so one device "
            f"must hold all from {first} on, with the output, and {cause}."
        )

    def _stage_demands(
        self, devices: Sequence[DeviceBudget], cut: Sequence[range]
    ) -> list[StageDemand]:
        """Return a cut's stages. The cut counts its layers from the node's first one."""
        layer_range, end = self.layer_range, self.checkpoint.config.layers
        places = [
            (device, layer_range.layers[offsets.start : offsets.stop])
            for device, offsets in zip(devices, cut, strict=True)
        ]
        if layer_range.head and layer_range.stop < end:
            places.append((devices[-1], range(end, end)))
        return [
            StageDemand(
                self.checkpoint,
                device,
                layers,
                layer_range.head and layers.stop == end,
                self.options.roundings,
                host_embedding=layers.start == 0 and self._can_pin_embedding(device),
            )
            for device, layers in places
        ]

    def _can_pin_embedding(self, device: DeviceBudget) -> bool:
        """Return whether a hybrid stage would gain by leaving the embedding in pinned memory."""
        limit = self.options.pinned_limit
        room = host_budget(self.hardware, self.options, pinning=True)
        return not device.unified and min(room, room if limit is None else limit) >= (
            MIN_PINNED_FOR_EMBEDDING
        )

    def _cut_by_room(
        self, devices: Sequence[DeviceBudget], budgets: Sequence[Fraction]
    ) -> list[range]:
        """Return the cut that leaves the most room on the fullest device.

        A cut in proportion to the budgets overlooks the embedding, the head and the scratch, which
        decide a tight fit.
        """
        checkpoint, layers = self.checkpoint, self.layer_range.layers
        chunk = self.options.chunk or MIN_DEFAULT_CHUNK
        smallest = Capacity(ctx=chunk, chunk=chunk, slots=1, pages=pages_for(chunk))
        parts = (checkpoint.require(range(n, n + 1), embedding=False, head=False) for n in layers)
        shard = Shard(0, self.options.ranks)
        sizes = [
            sum(shard_tensor(checkpoint, each, shard).nbytes for each in part) for part in parts
        ]
        rooms = []
        for index, (device, budget) in enumerate(zip(devices, budgets, strict=True)):
            ends = StageFootprint(
                checkpoint=checkpoint,
                backend=device.backend,
                layers=range(0),
                embedding=index == 0 and layers.start == 0,
                head=self.layer_range.head and index == len(devices) - 1,
                shard=shard,
            )
            fixed = ends.weights() + ends.scratch(smallest)
            rooms.append(float(budget - fixed))
        if checkpoint.config.kept_experts:
            return cuts.by_sizes(sizes, rooms)
        return cuts.by_room(len(layers), [room * len(layers) / sum(sizes) for room in rooms])

    def _finish(self, demands: list[DeviceDemand], capacity: Capacity, why: str) -> Placement:
        """Turn a cut that fits into a `Placement`, with its pinned memory and its reason."""
        checkpoint, options = self.checkpoint, self.options
        unpinned = [
            _stage_placement(stage, cold, capacity)
            for demand in demands
            for stage, cold in zip(demand.stages, demand.cold_experts(capacity), strict=True)
        ]
        unpinned.sort(key=lambda stage: stage.layers.start)
        transit = demands[0].transit
        if (in_transit := transit.bytes(capacity)) > transit.room:
            raise DeviceError(explain.transit_refusal(in_transit, transit.room, capacity, options))
        unpinned[0] = replace(unpinned[0], transit_bytes=in_transit)
        if self.hardware.model_in_ram:  # then the plan counts on pinning being free
            unpinned = [replace(stage, pin_copies=False) for stage in unpinned]
        unpinned = [_with_assistance(checkpoint, stage, options) for stage in unpinned]
        room = pinning.host_room(checkpoint, unpinned, self.hardware, options)
        stages = pinning.with_pinning(checkpoint, unpinned, capacity, room, options.pinned_limit)
        sentences = [why, *(explain.device_use(demand, stages, capacity) for demand in demands)]
        if checkpoint.drafter and stages[-1].head:
            size = format_bytes(checkpoint.drafter.nbytes)
            sentences.append(f"The drafter, of {size}, is on {stages[-1].device}.")
        if in_transit:
            sentences.append(f"Chunks between nodes take up to {format_bytes(in_transit)} of RAM.")
        if pinnable := pinning.pinnable_bytes(checkpoint, stages):
            sentences.append(explain.pinning(stages, pinnable, room, options))
        return Placement(stages=stages, capacity=capacity, reason=" ".join(sentences))


def _with_assistance(
    checkpoint: Checkpoint, stage: StagePlacement, options: Options
) -> StagePlacement:
    """Let the CPU help a hybrid: by default only with integer weights, where no bit changes."""
    if not stage.hybrid or options.cold_experts == "gpu":
        return stage
    if options.cold_experts == "cpu":
        return replace(stage, cpu_assists=True, exact_assist=False)
    formats = [{tensor.format for tensor in checkpoint.routed_experts(n)} for n in stage.layers]
    return replace(stage, cpu_assists=any(each.isdisjoint(FLOAT_FORMATS) for each in formats))


def _stage_placement(stage: StageDemand, cold: int, capacity: Capacity) -> StagePlacement:
    device = stage.device
    return StagePlacement(
        device=device.name,
        device_name=device.gpu.name if device.gpu else "",
        followers=stage.followers,
        layers=stage.layers,
        embedding=stage.embedding,
        head=stage.head,
        backend=device.backend.name,
        bytes=stage.weights(cold, capacity) + stage.working_bytes(capacity),
        budget=device.budget,
        hot_experts=sum(stage.checkpoint.config.expert_counts(stage.layers)) - cold,
        cold_experts=cold,
        host_embedding=stage.host_embedding and cold > 0,
        prompt_graphs=stage.prompt_graphs,
    )
