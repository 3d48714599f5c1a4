"""A hybrid stage's expert cache: its slots on the GPU, its host memory and its profile.

Each layer has a fixed number of homes for its hot experts. One buffer holds all the homes, then
two staging areas that the layers borrow in turn. Each layer sees it as slots of its own size.
"""

import itertools
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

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
from finback.stage.loading.reader import open_reader
from finback.stage.offload.footprint import hot_experts, staging_areas
from finback.stage.offload.guessing import crossing_seconds, min_trust
from finback.stage.offload.layer import CachedExperts, Unpinned
from finback.stage.offload.pinning import PinnedMemory
from finback.stage.offload.profile import read_profile, update_profile
from finback.stage.offload.ring import Ring
from finback.stage.runner.cuda_graphs import GraphRecorder
from finback.weights.checkpoint import Checkpoint
from finback.weights.formats import F32
from finback.weights.identity import layer_identity

SPARE_PINNED_BYTES = 384 * MIB  # for the ring, and the buffers of loading and of steps

_log = logging.getLogger(__name__)


class ExpertCache:
    """Its methods expect the stage's device and stream to be current."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        placement: StagePlacement,
        profile: Path | None,
        *,
        guesses: bool = True,
    ) -> None:
        config = checkpoint.config
        slots = hot_experts(config, placement.layers, placement.cold_experts)
        self._checkpoint = checkpoint
        self._config = config
        self._guesses = guesses
        self._device = torch.device(placement.device)
        self._placement = placement
        self._homes = {
            layer: count
            for layer, count in zip(placement.layers, slots, strict=True)
            if count < config.experts
        }
        self._tensors = {layer: checkpoint.routed_experts(layer) for layer in self._homes}
        if any(tensor.format == F32 for each in self._tensors.values() for tensor in each):
            raise DeviceError("Experts stored as F32 cannot be cold. Use a quantised file.")
        self._profile = profile
        self._identities = {
            layer: layer_identity(checkpoint, layer) for layer in (self._homes if profile else ())
        }
        self._pinned = PinnedMemory(self._device, copies=placement.pin_copies)
        self._ring: Ring | None = None
        self._lookups: Tensor | None = None
        self._assisted: dict[int, RoutedExperts] = {}
        self.layers: dict[int, CachedExperts] = {}

    @property
    def needs_host(self) -> bool:
        return self._ring is not None or bool(self._assisted)

    @property
    def routed(self) -> dict[int, RoutedExperts]:
        return {**self.layers, **self._assisted}

    def attach(
        self, ops: Ops, recorder: GraphRecorder, progress: Progress
    ) -> dict[int, RoutedExperts]:
        """Load the hot experts for a stage that runs on `ops`. Returns each layer's experts."""
        assert isinstance(ops, TritonOps), "no other backend can offload"
        self.load(ops.launch, recorder.on_host, progress)
        if self.needs_host:
            ops.stop_branching()
        return self.routed

    def load(
        self, launch: Launcher, on_host: Callable[[Callable[[], None]], None], progress: Progress
    ) -> None:
        stored = read_profile(self._profile) if self._profile else {}
        lookups = torch.zeros(len(self._homes), 2, dtype=torch.int64, device=self._device)
        lookups_of = dict(zip(self._homes, lookups, strict=True))
        copy_stream = torch.cuda.Stream(self._device, priority=CAPTURE_PRIORITY - 1)
        places, staging_area = self._allocate_pools()  # first, since it is the quickest way to fail
        sources = self._open_sources(on_host, progress)
        for done, (layer, (pool, staging)) in enumerate(places.items(), 1):
            uses = stored.get(self._identities.get(layer, ""), [])
            residency = self._initial_residency(layer, uses, lookups_of[layer])
            self.layers[layer] = CachedExperts(
                launch=launch,
                pool=replace(pool, limit=self._config.expert_limits[layer], slots=residency.slots),
                residency=residency,
                staging=staging,
                source=sources[layer],
                copy_stream=copy_stream,
            )
            self.layers[layer].move()
            progress("Loading hot experts", done, len(places))
        for cached, following in itertools.pairwise(self.layers.values()):
            cached.following = following
        self._lookups = lookups
        if self._placement.cpu_assists:
            self._enlist_cpu(on_host, progress)
        else:
            self._allow_guesses(staging_area)

    def report(self) -> ExpertReport:
        hits, misses = (0, 0) if self._lookups is None else self._lookups.sum(0).tolist()
        return ExpertReport(hits=hits, misses=misses)

    def save_profile(self) -> None:
        if self._profile:
            uses = {layer: cached.residency.uses.tolist() for layer, cached in self.layers.items()}
            update_profile(self._profile, {self._identities[n]: uses[n] for n in uses})

    def close(self) -> None:
        self.layers, self._assisted, self._lookups = {}, {}, None
        if self._ring:
            self._ring.close()
            self._ring = None
        self._pinned.close()

    def _allocate_pools(self) -> tuple[dict[int, tuple[Experts, int]], Tensor]:
        """Each layer's pool with its first staging slot, and the bytes of the staging areas."""
        config, placement = self._config, self._placement
        areas, area = staging_areas(self._checkpoint, placement.layers, placement.cold_experts)
        sizes = {layer: self._checkpoint.expert_bytes(layer) for layer in self._homes}
        taken = (count * sizes[layer] for layer, count in self._homes.items())
        *starts, homes_end = itertools.accumulate(taken, initial=0)
        memory = torch.empty(homes_end + areas * area, dtype=torch.uint8, device=self._device)
        places = {}
        for (layer, size), start in zip(sizes.items(), starts, strict=True):
            staging = -(-(homes_end + layer % areas * area - start) // size)
            slots = staging + config.experts - self._homes[layer]
            records = memory[start : start + slots * size].view(slots, size)
            formats = [tensor.format for tensor in self._tensors[layer]]
            places[layer] = (
                pool_over(records, formats, config.expert_size, config.hidden_size),
                staging,
            )
        return places, memory[homes_end:]

    def _allow_guesses(self, staging_area: Tensor) -> None:
        """Where few experts are cold, guessing would mostly delay layers that miss none."""
        config = self._config
        eligible = [
            layer
            for layer, cached in self.layers.items()
            if layer >= config.hash_layers
            and 2 * self._homes[layer] <= config.experts
            and not isinstance(cached.source, Unpinned)
        ]
        if self._guesses and eligible:
            first = eligible[0]
            needed = min_trust(self._checkpoint, first, self.layers[first], staging_area)
            for layer in eligible:
                self.layers[layer].min_trust = needed

    def _enlist_cpu(
        self, on_host: Callable[[Callable[[], None]], None], progress: Progress
    ) -> None:
        from finback.stage.offload import assisted  # loads LLVM

        assistant, on_cpu, pinned = assisted.Assistant(self._config), {}, []
        with open_reader(torch.device("cpu")) as mapped:
            for layer, tensors in self._tensors.items():
                if not isinstance(source := self.layers[layer].source, Unpinned):
                    on_cpu[layer] = assistant.adopt(layer, tensors, source)
                    pinned.append(layer)
                elif all(tensor.in_place for tensor in tensors):  # others have no pages to read
                    on_cpu[layer] = assistant.adopt(layer, tensors, list(map(mapped, tensors)))
        assistant.compile(progress)
        bus = NO_BUS
        if pinned:
            used, crossing = self._config.experts_used, crossing_seconds(self.layers[pinned[0]])
            one_job, all_jobs = (assistant.seconds_for(on_cpu[pinned[0]], n) for n in (1, used))
            bus = assisted.balanced(crossing, one_job, all_jobs, used)
            _log.info(
                "An expert takes %.0f us to reach %s. The CPU computes one in %.0f us and %d in "
                "%.0f us, so it takes about %.1f of that many misses.",
                *(1e6 * crossing, self._device, 1e6 * one_job, used, 1e6 * all_jobs),
                max(used * (1 - bus.share) - bus.lead, 0),
            )
        for layer, experts in on_cpu.items():
            self._assisted[layer] = assisted.AssistedExperts(
                cached=self.layers[layer],
                on_cpu=experts,
                handover=assistant.handover,
                bus=bus if layer in pinned else NO_BUS,
                on_host=on_host,
                handed=torch.cuda.Event(),
            )

    def _open_sources(
        self, on_host: Callable[[Callable[[], None]], None], progress: Progress
    ) -> dict[int, Sequence[Tensor] | Unpinned]:
        sources: dict[int, Sequence[Tensor] | Unpinned] = {}
        allowance = self._placement.pinned_bytes
        with self._pinned.leaving_room(SPARE_PINNED_BYTES):
            for done, (layer, tensors) in enumerate(self._tensors.items(), 1):
                allowance -= sum(tensor.nbytes for tensor in tensors)
                if allowance < 0 or (pinned := self._pinned.pin(tensors)) is None:
                    break
                sources[layer] = pinned
                progress("Pinning experts", done, len(self._tensors))
        if unpinned := {n: tensors for n, tensors in self._tensors.items() if n not in sources}:
            self._ring = Ring(list(itertools.chain(*unpinned.values())))
            sources |= {n: Unpinned(each, self._ring, on_host) for n, each in unpinned.items()}
        if self._pinned.copied_bytes:
            _log.warning(
                "The driver would not pin the model's file in place, so %s of experts were copied.",
                format_bytes(self._pinned.copied_bytes),
            )
        if unpinned:
            _log.warning(
                "The experts of %d of %d layers on %s could not be pinned. Their misses are read "
                "from the file, which is slower.",
                *(len(unpinned), len(sources), self._device),
            )
        return sources

    def _initial_residency(self, layer: int, uses: list[int], lookups: Tensor) -> Residency:
        """The most used experts start hot, with moves planned that bring them in."""
        experts, count = self._config.experts, self._homes[layer]
        uses = uses if len(uses) == experts else [0] * experts
        hot = sorted(range(experts), key=lambda expert: -uses[expert])[:count]
        homes = dict(zip(hot, itertools.count()))
        home = [homes.get(expert, -1) for expert in range(experts)]
        moves = [count, *itertools.chain(*homes.items()), *[0] * 2 * (experts - count)]
        # The heat that each expert would settle at, if it went on being used as often.
        warmth = self._config.experts_used / (1 - DECAY) / max(sum(uses), 1)

        def on_device(values: Sequence[float], dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.tensor(values, dtype=dtype, device=self._device)

        return Residency(
            home=on_device(home),
            heat=on_device([warmth * use for use in uses], torch.float32),
            uses=on_device(uses, torch.int64),
            lookups=lookups,
            slots=on_device([*home, -1]),
            moves=on_device(moves),
            guess=on_device([0, -1, 0, -1]),
            trust=on_device([1.0], torch.float32),
        )
