"""The expert cache of a stage that offloads: its expert slots, host memory and profile.

Each layer has a fixed number of hot slots on the GPU. One buffer holds every layer's hot slots,
and then two staging areas that the layers borrow alternately. Each layer sees that buffer as expert
slots of its own experts' size.
"""

import itertools
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor
from triton import cdiv

from finback.core.errors import DeviceError
from finback.core.placement import ExpertReport, StagePlacement
from finback.core.progress import Progress
from finback.core.units import MIB, format_bytes
from finback.model.weights import RoutedExperts
from finback.ops.interface import CAPTURE_PRIORITY, Ops
from finback.ops.operands import Experts
from finback.ops.triton.backend import TritonOps
from finback.ops.triton.handover import NO_BUS
from finback.ops.triton.launcher import Launcher
from finback.ops.triton.residency import DECAY, Residency, pool_over
from finback.stage.lane import Event, SideLane
from finback.stage.loading.reader import open_reader
from finback.stage.offload.footprint import hot_experts, staging_areas
from finback.stage.offload.layer import CachedExperts
from finback.stage.offload.pinning import PinnedMemory
from finback.stage.offload.prefetch import fetch_seconds, min_accuracy
from finback.stage.offload.profile import read_profile, update_profile
from finback.stage.offload.ring import Ring
from finback.stage.offload.source import ExpertSource, FileSource, OnHost, PinnedSource
from finback.stage.runner.cuda_graphs import GraphRecorder
from finback.weights.checkpoint import Checkpoint
from finback.weights.formats import F32
from finback.weights.identity import layer_identity

SPARE_PINNED_BYTES = 384 * MIB  # for the ring, and the buffers of loading and of steps

_log = logging.getLogger(__name__)


class ExpertCache:
    """A stage's offloaded experts: the hot ones on the GPU, in front of all of them on the host.

    It covers the layers that have cold experts. Its methods expect the stage's lane to be current.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        placement: StagePlacement,
        profile: Path | None,
        *,
        prefetch: bool = True,
    ) -> None:
        config = checkpoint.config
        hot_counts = hot_experts(config, placement.layers, placement.cold_experts)
        self._checkpoint = checkpoint
        self._config = config
        self._prefetch = prefetch
        self._device = torch.device(placement.device)
        self._placement = placement
        self._hot_counts = {
            layer: count
            for layer, count in zip(placement.layers, hot_counts, strict=True)
            if count < config.layer(layer).experts
        }
        self._tensors = {layer: checkpoint.routed_experts(layer) for layer in self._hot_counts}
        if any(tensor.format == F32 for each in self._tensors.values() for tensor in each):
            raise DeviceError("Experts stored as F32 cannot be cold. Use a quantised file.")
        self._profile = profile
        self._identities = {
            layer: layer_identity(checkpoint, layer)
            for layer in (self._hot_counts if profile else ())
        }
        self._pinned = PinnedMemory(self._device, copies=placement.pin_copies)
        self._ring: Ring | None = None
        self._lookups: Tensor | None = None
        self._assisted: dict[int, RoutedExperts] = {}
        self.layers: dict[int, CachedExperts] = {}

    def attach(
        self, ops: Ops, recorder: GraphRecorder, progress: Progress
    ) -> dict[int, RoutedExperts]:
        """Load the hot experts for a stage that runs on `ops`. Returns each layer's experts."""
        assert isinstance(ops, TritonOps), "no other backend can offload"
        self._load(ops.launch, recorder.on_host, progress)
        if self._ring is not None or self._assisted:  # work on the host cuts the CUDA graphs
            ops.disable_fork_join()
        return {**self.layers, **self._assisted}

    def _load(self, launch: Launcher, on_host: OnHost, progress: Progress) -> None:
        stored = read_profile(self._profile) if self._profile else {}
        lookups = torch.zeros(len(self._hot_counts), 2, dtype=torch.int64, device=self._device)
        lookups_of = dict(zip(self._hot_counts, lookups, strict=True))
        copy_lane = SideLane(self._device, priority=CAPTURE_PRIORITY - 1)
        # The pools come before the slow pinning, so that a lack of GPU memory shows at once.
        pools, staging_area = self._allocate_pools()
        sources = self._open_sources(on_host, progress)
        for done, (layer, (pool, staging)) in enumerate(pools.items(), 1):
            uses = stored.get(self._identities.get(layer, ""), [])
            residency = self._initial_residency(layer, uses, lookups_of[layer])
            self.layers[layer] = CachedExperts(
                launch=launch,
                pool=replace(
                    pool, limit=self._config.layer(layer).expert_limit, slots=residency.slots
                ),
                residency=residency,
                staging=staging,
                source=sources[layer],
                copy_lane=copy_lane,
            )
            self.layers[layer].fetch_planned()
            progress("Loading hot experts", done, len(pools))
        for layer, cached in self.layers.items():
            cached.next_layer = self.layers.get(layer + 1)
        self._lookups = lookups
        if self._placement.cpu_assists:
            self._start_cpu_assist(on_host, progress)
        else:
            self._enable_prefetch(staging_area)

    def report(self) -> ExpertReport:
        """The hits and misses of the small steps so far. This waits for the device."""
        hits, misses = (0, 0) if self._lookups is None else self._lookups.sum(0).tolist()
        return ExpertReport(hits=hits, misses=misses)

    def save_profile(self) -> None:
        """Write each expert's uses to the profile, if the stage has one."""
        if self._profile:
            uses = {layer: cached.residency.uses.tolist() for layer, cached in self.layers.items()}
            update_profile(self._profile, {self._identities[n]: uses[n] for n in uses})

    def close(self) -> None:
        """Release the GPU and host memory. The lane must have been drained."""
        for cached in self.layers.values():
            with suppress(RuntimeError):  # after a fault on the GPU nothing is running
                cached.drain()
        self.layers, self._assisted, self._lookups = {}, {}, None
        if self._ring:
            self._ring.close()
            self._ring = None
        self._pinned.close()

    def _allocate_pools(self) -> tuple[dict[int, tuple[Experts, int]], Tensor]:
        """Allocate each layer's pool with its first staging slot, and the staging areas' bytes."""
        config, placement = self._config, self._placement
        areas, area = staging_areas(self._checkpoint, placement.layers, placement.cold_experts)
        sizes = {layer: self._checkpoint.expert_bytes(layer) for layer in self._hot_counts}
        taken = (count * sizes[layer] for layer, count in self._hot_counts.items())
        *starts, hot_end = itertools.accumulate(taken, initial=0)
        memory = torch.empty(hot_end + areas * area, dtype=torch.uint8, device=self._device)
        pools = {}
        area_starts = itertools.cycle(range(hot_end, len(memory), area))
        for (layer, size), start in zip(sizes.items(), starts, strict=True):
            area_start = next(area_starts)
            staging = cdiv(area_start - start, size)  # the first whole expert slot in the area
            expert_slots = staging + config.layer(layer).experts - self._hot_counts[layer]
            records = memory[start : start + expert_slots * size].view(expert_slots, size)
            formats = [tensor.format for tensor in self._tensors[layer]]
            pools[layer] = (
                pool_over(records, formats, config.expert_size, config.hidden_size),
                staging,
            )
        return pools, memory[hot_end:]

    def _enable_prefetch(self, staging_area: Tensor) -> None:
        """Turn on prefetch for the pinned layers that route by score and are at least half cold.

        Where few experts are cold, predicting would mostly delay layers that miss none.
        """
        config = self._config
        eligible = [
            layer
            for layer, cached in self.layers.items()
            if config.layer(layer).routing == "top_k"
            and 2 * self._hot_counts[layer] <= config.layer(layer).experts
            and not cached.source.needs_host
        ]
        if self._prefetch and eligible:
            first = eligible[0]
            needed = min_accuracy(self._checkpoint, first, self.layers[first], staging_area)
            for layer in eligible:
                self.layers[layer].min_accuracy = needed

    def _start_cpu_assist(self, on_host: OnHost, progress: Progress) -> None:
        """Let the CPU compute some misses of each layer whose experts it can read in place."""
        from finback.stage.offload import assisted  # loads LLVM

        assistant = assisted.Assistant(self._config, pinned=self._device.type == "cuda")
        on_cpu = {}
        with open_reader(torch.device("cpu")) as mapped:
            for layer, tensors in self._tensors.items():
                data = self.layers[layer].source.host_bytes(mapped)
                if data is not None:
                    on_cpu[layer] = assistant.adopt(layer, tensors, data)
        pinned = [layer for layer in on_cpu if not self.layers[layer].source.needs_host]
        assistant.compile(progress)
        bus = NO_BUS
        if pinned:
            used = self._config.experts_used
            fetching = fetch_seconds(self.layers[pinned[0]])
            timed, count = on_cpu[pinned[0]], self._config.layer(pinned[0]).experts
            one_job, all_jobs = (assistant.seconds_for(timed, count, n) for n in (1, used))
            bus = assisted.balanced(fetching, one_job, all_jobs, used)
            _log.info(
                "An expert takes %.0f us to reach %s. The CPU computes one in %.0f us and %d in "
                "%.0f us, so it takes about %.1f of that many misses.",
                1e6 * fetching,
                self._device,
                1e6 * one_job,
                used,
                1e6 * all_jobs,
                max(used * (1 - bus.share) - bus.lead, 0),
            )
        for layer, experts in on_cpu.items():
            self._assisted[layer] = assisted.AssistedExperts(
                cached=self.layers[layer],
                on_cpu=experts,
                handover=assistant.handover,
                bus=bus if layer in pinned else NO_BUS,
                on_host=on_host,
                handed=Event(self._device),
            )

    def _open_sources(self, on_host: OnHost, progress: Progress) -> dict[int, ExpertSource]:
        """Pin whole layers while the allowance and the driver let it. The rest stay in the file."""
        sources: dict[int, ExpertSource] = {}
        allowance = self._placement.pinned_bytes
        with self._pinned.leaving_room(SPARE_PINNED_BYTES):
            for done, (layer, tensors) in enumerate(self._tensors.items(), 1):
                allowance -= sum(tensor.nbytes for tensor in tensors)
                pinned = self._pinned.pin(tensors) if allowance >= 0 else None
                if pinned is None:
                    break
                sources[layer] = PinnedSource(pinned)
                progress("Pinning experts", done, len(self._tensors))
        unpinned = {n: tensors for n, tensors in self._tensors.items() if n not in sources}
        if unpinned:
            self._ring = Ring(list(itertools.chain(*unpinned.values())), self._device)
            for layer, tensors in unpinned.items():
                sources[layer] = FileSource(tensors, self._ring, on_host)
        if self._pinned.copied_bytes:
            _log.warning(
                "The driver would not pin the model's file in place, so %s of experts were copied.",
                format_bytes(self._pinned.copied_bytes),
            )
        if unpinned:
            _log.warning(
                "The experts of %d of %d layers on %s could not be pinned. Their misses are read "
                "from the file, which is slower.",
                len(unpinned),
                len(sources),
                self._device,
            )
        return sources

    def _initial_residency(self, layer: int, uses: list[int], lookups: Tensor) -> Residency:
        """A layer's residency with its most used experts hot, and the moves that bring them in."""
        experts, count = self._config.layer(layer).experts, self._hot_counts[layer]
        uses = uses if len(uses) == experts else [0] * experts
        hot = sorted(range(experts), key=lambda expert: -uses[expert])[:count]
        slot_of = dict(zip(hot, itertools.count()))
        hot_slots = [slot_of.get(expert, -1) for expert in range(experts)]
        pairs = list(itertools.chain(*slot_of.items()))
        moves = [count, *pairs] + [0] * (2 * experts - len(pairs))
        # Each expert starts at the heat that it would settle at, if it went on being used as often.
        heat_per_use = self._config.experts_used / (1 - DECAY) / max(sum(uses), 1)

        def on_device(values: Sequence[float], dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.tensor(values, dtype=dtype, device=self._device)

        return Residency(
            hot_slot=on_device(hot_slots),
            heat=on_device([heat_per_use * use for use in uses], torch.float32),
            uses=on_device(uses, torch.int64),
            lookups=lookups,
            slots=on_device([*hot_slots, -1]),
            moves=on_device(moves),
            prefetch=on_device([0, -1, 0, -1]),
            accuracy=on_device([1.0], torch.float32),
        )
