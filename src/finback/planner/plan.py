"""From a checkpoint's header, the hardware and the options to a `Placement`. A pure function.

Three choices follow one another: the devices, the cut, and what each device keeps. Whenever every
weight can stay on its device it does, even if the default sizes must shrink for that.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fractions import Fraction

from finback.core.batch import pages_for
from finback.core.errors import DeviceError, OptionError
from finback.core.placement import Capacity, LayerRange, Placement, StagePlacement
from finback.core.units import GIB, MIB, format_bytes
from finback.hardware.devices import Hardware
from finback.planner import cuts
from finback.planner.memory import pinning
from finback.planner.memory.budgets import Device, budget_devices
from finback.planner.memory.capacity import MIN_DEFAULT_CHUNK, Defaults, choose_capacity, grow_pool
from finback.planner.memory.loads import Load, Part, group_by_device
from finback.planner.memory.prefix_cache import cache_bytes
from finback.planner.options import Options
from finback.planner.report import explain
from finback.stage.footprint import StageFootprint
from finback.weights.checkpoint import Checkpoint

GPU_DEFAULTS = Defaults(chunk=8192, slots=32, state_bytes=4 * GIB)
CPU_DEFAULTS = Defaults(chunk=512, slots=8, state_bytes=256 * MIB)  # too slow to fill more
HYBRID_SLOTS = 8

# Prefill streams every cold expert once a chunk, so a hybrid wants a large one. But its scratch
# displaces experts, so a smaller one is taken rather than leave less than this share hot.
MIN_HOT_SHARE = 1 / 16
SMALL_HYBRID_CHUNK = 4096


def plan(
    checkpoint: Checkpoint,
    hardware: Hardware,
    options: Options,
    layer_range: LayerRange | None = None,
    capacity: Capacity | None = None,
) -> Placement:
    """Place a model, or a cluster node's `layer_range` within the agreed `capacity`."""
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
    planner = _Planner(
        checkpoint, hardware, options, layer_range or LayerRange(0, config.layers, True), capacity
    )
    if named := options.named_devices:
        placement = planner.on_named(named)
    elif hardware.gpus:
        placement = planner.on_best_gpus()
    else:
        why = "There is no GPU, so the model runs on the CPU."
        placement = planner.on(planner.devices(["cpu"]), why)
    cache = cache_bytes(checkpoint, placement.stages, hardware, options)
    return replace(placement, cache_bytes=cache)


@dataclass(frozen=True)
class _Planner:
    checkpoint: Checkpoint
    hardware: Hardware
    options: Options
    layer_range: LayerRange
    agreed: Capacity | None

    def devices(self, names: Sequence[str]) -> list[Device]:
        return budget_devices(names, self.hardware, self.options)

    def on_named(self, names: Sequence[str]) -> Placement:
        devices = self.devices(names)
        if len(devices) == 1:
            return self.on(devices, f"{devices[0].label} was named.")
        basis = "--split" if self.options.shares else "their memory"
        return self.on(devices, f"The layers are split over the devices named, by {basis}.")

    def on_best_gpus(self) -> Placement:
        """The CPU is never a fallback for GPUs that are too small."""
        alone = {gpu: self.devices([gpu.device])[0] for gpu in self.hardware.gpus}
        # An integrated GPU may have more memory than a card beside it, but is slower.
        ranked = sorted(alone, key=lambda gpu: (gpu.integrated, -alone[gpu].budget))
        only = "is the only GPU" if len(ranked) == 1 else None
        for gpu in ranked:
            why = f"{gpu.label} {only or 'is the best GPU that holds the model'}."
            if placement := self._resident([alone[gpu]], why):
                return placement

        # All GPUs of the best kind, less any so small that it would fail or slow all the others.
        best = ranked[0]
        alike = [gpu for gpu in ranked if gpu.integrated == best.integrated]
        fallbacks = []
        for count in range(min(len(alike), len(self.layer_range.layers)), 1, -1):
            names = [gpu.device for gpu in self.hardware.gpus if gpu in alike[:count]]
            why = f"No GPU holds the model, so the layers are split over {count}, by memory."
            with suppress(DeviceError):
                if self._prefills_well(placement := self.on(self.devices(names), why)):
                    return placement
                fallbacks.append(placement)
        try:
            why = f"{best.label} {only or 'is the best GPU, and a split would be slower'}."
            fallbacks.append(self._hybrid([alone[best]], why))
        except DeviceError:
            if not fallbacks:
                raise
        return max(fallbacks, key=lambda placement: placement.capacity.chunk)

    def _prefills_well(self, placement: Placement) -> bool:
        hybrid = any(stage.hybrid for stage in placement.stages)
        return not hybrid or placement.capacity.chunk >= (self.options.chunk or SMALL_HYBRID_CHUNK)

    def on(self, devices: Sequence[Device], why: str) -> Placement:
        return self._resident(devices, why) or self._hybrid(devices, why)

    def _resident(self, devices: Sequence[Device], why: str) -> Placement | None:
        """With no cold experts, on whichever cut allows the larger sizes."""
        defaults = _defaults(devices)
        found = []
        for loads in self._cuts(devices):

            def fits(capacity: Capacity, loads: list[Load] = loads) -> bool:
                return all(load.whole_weights <= load.room(capacity) for load in loads)

            if fits(capacity := self._capacity(defaults, fits)):
                found.append((capacity, loads))
        if not found:
            return None
        capacity, loads = max(found, key=lambda each: (each[0].ctx, each[0].slots, each[0].chunk))
        return self._finish(loads, self.agreed or _with_spare_pages(loads, capacity, defaults), why)

    def _hybrid(self, devices: Sequence[Device], why: str) -> Placement:
        """Memory goes to experts, so the pool holds one context and no more."""
        defaults = replace(_defaults(devices), slots=HYBRID_SLOTS)
        refusals = []
        for loads in self._cuts(devices):
            capacity = self._hybrid_capacity(loads, defaults)
            fullest = max(loads, key=lambda load: load.shortfall(capacity))
            if fullest.shortfall(capacity) > 0:
                refusals.append((fullest, capacity))
                continue
            placement = self._finish(loads, capacity, why)
            smaller = replace(defaults, chunk=SMALL_HYBRID_CHUNK)
            if capacity.chunk > smaller.chunk and any(map(_starved, placement.stages)):
                return self._finish(loads, self._hybrid_capacity(loads, smaller), why)
            return placement
        load, capacity = min(refusals, key=lambda each: each[0].shortfall(each[1]))
        raise DeviceError(explain.refusal(load, capacity, self.options))

    def _hybrid_capacity(self, loads: list[Load], defaults: Defaults) -> Capacity:
        def fits(capacity: Capacity) -> bool:
            return all(load.shortfall(capacity) <= 0 for load in loads)

        return self._capacity(defaults, fits)

    def _capacity(self, defaults: Defaults, fits: Callable[[Capacity], bool]) -> Capacity:
        max_context = self.checkpoint.config.max_context
        return self.agreed or choose_capacity(self.options, defaults, max_context, fits)

    def _cuts(self, devices: Sequence[Device]) -> list[list[Load]]:
        """The cuts to try, the preferred one first."""
        layers = len(self.layer_range.layers)
        if len(devices) > layers:
            raise OptionError(f"{len(devices)} devices were named for only {layers} layers.")
        if shares := self.options.shares:
            choices = [cuts.by_shares(layers, shares)]
            for device, part in zip(devices, choices[0], strict=True):
                if not part:
                    raise OptionError(f"--split gives {device.name} none of the {layers} layers.")
        else:
            budgets = [Fraction(max(device.budget, 1), devices.count(device)) for device in devices]
            choices = [cuts.none_empty(cuts.by_shares(layers, budgets))]
            if len(devices) > 1 and (other := self._even_room(devices, budgets)) != choices[0]:
                choices.append(other)
        return [group_by_device(self._parts(devices, self._sparing_taps(cut))) for cut in choices]

    def _sparing_taps(self, cut: list[range]) -> list[range]:
        """The layers that a drafter reads stay with the head. A cut that was named is not moved."""
        drafter, layer_range = self.checkpoint.drafter, self.layer_range
        if not (drafter and drafter.design.taps):
            return cut
        first, end = drafter.design.taps[0], self.checkpoint.config.layers
        if not layer_range.head and layer_range.stop <= first:
            return cut
        if not (layer_range.head and layer_range.start <= first and layer_range.stop == end):
            cause = f"a node has layers {layer_range}"
        elif (
            moved := cuts.last_from(cut, first - layer_range.start)
        ) != cut and self.options.shares:
            cause = f"--split starts the last device at layer {layer_range.start + cut[-1].start}"
        elif not all(moved):
            cause = f"that leaves too few for {len(cut)} devices"
        else:
            return moved
        raise OptionError(
            f"The drafter reads layers {', '.join(map(str, drafter.design.taps))}, so one device "
            f"must hold all from {first} on, with the output, and {cause}."
        )

    def _parts(self, devices: Sequence[Device], cut: Sequence[range]) -> list[Part]:
        """`cut` counts from the share's first layer."""
        layer_range, end = self.layer_range, self.checkpoint.config.layers
        places = [
            (device, layer_range.layers[part.start : part.stop])
            for device, part in zip(devices, cut, strict=True)
        ]
        if layer_range.head and layer_range.stop < end:
            places.append((devices[-1], range(end, end)))
        return [
            Part(
                self.checkpoint,
                device,
                layers,
                layer_range.head and layers.stop == end,
                self.options.roundings,
            )
            for device, layers in places
        ]

    def _even_room(self, devices: Sequence[Device], budgets: Sequence[Fraction]) -> list[range]:
        """Shares overlook the embedding, the head and scratch, which decide a tight fit."""
        checkpoint, layers = self.checkpoint, self.layer_range.layers
        chunk = self.options.chunk or MIN_DEFAULT_CHUNK
        least = Capacity(ctx=chunk, chunk=chunk, slots=1, pages=pages_for(chunk))
        all_layers = sum(t.nbytes for t in checkpoint.require(layers, embedding=False, head=False))
        rooms = []
        for index, (device, budget) in enumerate(zip(devices, budgets, strict=True)):
            ends = StageFootprint(
                checkpoint=checkpoint,
                backend=device.backend,
                layers=range(0),
                embedding=index == layers.start == 0,
                head=self.layer_range.head and index == len(devices) - 1,
            )
            fixed = ends.weights() + ends.scratch(least)
            rooms.append(float(budget - fixed) * len(layers) / all_layers)
        return cuts.by_room(len(layers), rooms)

    def _finish(self, loads: list[Load], capacity: Capacity, why: str) -> Placement:
        checkpoint, options = self.checkpoint, self.options
        unpinned = [
            _stage(part, cold, capacity)
            for load in loads
            for part, cold in zip(load.parts, load.cold_experts(capacity), strict=True)
        ]
        unpinned.sort(key=lambda stage: stage.layers.start)
        if self.hardware.model_in_ram:  # then the plan counts on pinning being free
            unpinned = [replace(stage, pin_copies=False) for stage in unpinned]
        if options.cold_experts == "cpu":
            unpinned = [replace(stage, cpu_assists=stage.hybrid) for stage in unpinned]
        room = pinning.host_room(unpinned, self.hardware, options)
        stages = pinning.with_pinning(checkpoint, unpinned, room, options.pinned_limit)
        sentences = [why, *(explain.device_use(load, stages, capacity) for load in loads)]
        if checkpoint.drafter and stages[-1].head:
            size = format_bytes(checkpoint.drafter.nbytes)
            sentences.append(f"The drafter, of {size}, is on {stages[-1].device}.")
        if pinnable := pinning.pinnable_bytes(checkpoint, stages):
            pinned = sum(stage.pinned_bytes for stage in stages)
            sentences.append(explain.pinning(pinned, pinnable, room, options))
        return Placement(stages=stages, capacity=capacity, reason=" ".join(sentences))


def _defaults(devices: Sequence[Device]) -> Defaults:
    return GPU_DEFAULTS if all(device.gpu for device in devices) else CPU_DEFAULTS


def _with_spare_pages(loads: list[Load], capacity: Capacity, defaults: Defaults) -> Capacity:
    """They take at most half of what is left, so that other programs still find room."""
    floors = [(load, (load.room(capacity) + load.whole_weights) // 2) for load in loads]

    def affordable(larger: Capacity) -> bool:
        state = sum(part.footprint.kv_cache(larger) for load in loads for part in load.parts)
        return state <= defaults.state_bytes and all(
            load.room(larger) >= floor for load, floor in floors
        )

    return grow_pool(capacity, affordable)


def _starved(stage: StagePlacement) -> bool:
    return stage.hot_experts < MIN_HOT_SHARE * (stage.hot_experts + stage.cold_experts)


def _stage(part: Part, cold: int, capacity: Capacity) -> StagePlacement:
    device = part.device
    return StagePlacement(
        device=device.name,
        device_name=device.gpu.name if device.gpu else "",
        layers=part.layers,
        embedding=part.embedding,
        head=part.head,
        backend=device.backend.name,
        bytes=part.weights(cold) + part.working(capacity),
        budget=device.budget,
        hot_experts=len(part.layers) * part.checkpoint.config.experts - cold,
        cold_experts=cold,
    )
