"""A hybrid stage's host memory, files and threads: it opens each layer's `ExpertSource`."""

import logging
from collections.abc import Mapping, Sequence

import torch

from finback.core.errors import EngineError
from finback.core.placement import StagePlacement
from finback.core.progress import Progress
from finback.core.units import MIB, format_bytes
from finback.ops.cpu.launcher import Launcher
from finback.ops.cpu.responders import Responders, Service, default_threads
from finback.ops.operands import Matrix
from finback.stage.offload.disk import SLACK_BYTES, DiskTier, lay_out
from finback.stage.offload.footprint import CacheLayout, OffloadedLayer
from finback.stage.offload.pinning import PinnedMemory
from finback.stage.offload.source import ExpertSource
from finback.stage.offload.tiers import Tiers, divide
from finback.weights.checkpoint import Checkpoint
from finback.weights.schema import EMBEDDING

SPARE_PINNED_BYTES = 384 * MIB  # for the spare host slots, and the buffers of loading and of steps
MIN_READING_THREADS = 4  # they mostly wait, so even a small CPU should keep the disk busy

_log = logging.getLogger(__name__)


def most_used_first(uses: Sequence[int]) -> list[int]:
    """The experts in the order in which they fill the tiers."""
    return sorted(range(len(uses)), key=lambda expert: -uses[expert])


class HostExperts:
    """The tiers behind the GPU: pinned RAM, and then the disk."""

    def __init__(
        self, checkpoint: Checkpoint, placement: StagePlacement, layout: CacheLayout
    ) -> None:
        self._checkpoint = checkpoint
        self._placement = placement
        self._layout = layout
        self._device = torch.device(placement.device)
        self.pinned = PinnedMemory(self._device, copies=placement.pin_copies)
        self._responders: Responders | None = None
        self.launcher = Launcher()  # of the CPU's kernels
        self.disk: DiskTier | None = None  # unless every layer is pinned whole
        self.tiers: dict[int, Tiers] = {}  # by layer, as the driver has allowed them
        self.host_slots: dict[int, list[int]] = {}  # by layer, as they are at the start

    def pin_embedding(self) -> Matrix | None:
        tensor = self._checkpoint.tensors[EMBEDDING]
        if pinned := self.pinned.pin([tensor]):
            rows, columns = tensor.shape
            return Matrix(tensor.format, (1, rows, columns), pinned[0].view(1, -1))
        _log.warning("The driver would not pin the embedding, so it is on %s.", self._device)
        return None

    def open(
        self, uses: Mapping[int, Sequence[int]], progress: Progress
    ) -> dict[int, ExpertSource]:
        """Pin what the plan and the driver allow, and fill it with the most used experts."""
        layers, sources = self._layout.layers, dict[int, ExpertSource]()
        slots = self._pin(sources, progress)
        if not slots:
            return sources
        tensors = {layer.number: self._checkpoint.routed_experts(layer.number) for layer in slots}
        direct = self._placement.direct_reads
        disk = self.disk = DiskTier(
            list(tensors.values()), self.pinned, self.launcher, direct=direct
        )
        for done, (layer, matrices) in enumerate(slots.items(), 1):
            number, tiers = layer.number, self.tiers[layer.number]
            held = most_used_first(uses[number])[tiers.anchored :][: tiers.pinned]
            disk.load(tensors[number], held, matrices)
            slot_of = {expert: slot for slot, expert in enumerate(held)}
            self.host_slots[number] = [slot_of.get(n, -1) for n in range(layer.experts)]
            access = disk.access(tensors[number], matrices, in_steps=tiers.on_disk > 0)
            sources[number] = ExpertSource(matrices, access)
            progress("Reading experts", done, len(slots))
        if on_disk := sum(tiers.on_disk for tiers in self.tiers.values()):
            _log.warning(
                "%s of the %s experts that %s offloads could not be pinned. Their misses are read "
                "from the file, which is slower.",
                f"{on_disk:,}",
                f"{sum(layer.experts for layer in layers):,}",
                self._device,
            )
        return sources

    def respond(self, computing: Service | None, progress: Progress) -> None:
        """Start the threads that read experts for the GPU, and compute those of that service."""
        reading = self.disk.service if self.disk else None
        if services := [service for service in (reading, computing) if service]:
            self.launcher.compile(progress)
            threads = max(default_threads(), MIN_READING_THREADS if reading else 1)
            self._responders = Responders(self.launcher, services, threads)

    def check(self) -> None:
        """Raise if the GPU has gone on without an expert. Call it after waiting for a step."""
        if self.disk:
            self.disk.check()
        if any(bell.gave_up for bell in self.pinned.doorbells):
            raise EngineError(
                f"{self._device} waited about a minute for the CPU or the disk to deliver an "
                "expert, and gave up. Load the model again."
            )

    def close(self) -> None:
        """Stop the threads, and unpin the memory. No kernel may still be reading it."""
        if self._responders:
            self._responders.close()
        if self.disk:
            self.disk.close()
        self._responders = self.disk = None
        self.pinned.close()

    def _pin(
        self, whole: dict[int, ExpertSource], progress: Progress
    ) -> dict[OffloadedLayer, list[torch.Tensor]]:
        """Add the layers that are pinned whole to `whole`. Returns the others' empty host slots."""
        layout, placement = self._layout, self._placement
        planned = divide(layout, placement.pinned_bytes)
        slots, refused = {}, False
        with self.pinned.leaving_room(SPARE_PINNED_BYTES):
            for done, (layer, tiers) in enumerate(zip(layout.layers, planned, strict=True), 1):
                tensors = self._checkpoint.routed_experts(layer.number)
                count, memory = 0 if refused else tiers.pinned, None
                if count == layer.experts:
                    if pinned := self.pinned.pin(tensors):
                        whole[layer.number] = ExpertSource(
                            [each.view(count, -1) for each in pinned]
                        )
                        self.host_slots[layer.number] = list(range(count))
                    refused = not pinned
                elif count:
                    memory = self.pinned.allocate(count * layer.expert_bytes + SLACK_BYTES)
                    refused = memory is None
                count = 0 if refused else count
                if layer.number not in whole:
                    nothing = torch.empty(0, dtype=torch.uint8, device="cpu")
                    slots[layer] = lay_out(nothing if memory is None else memory, tensors, count)
                self.tiers[layer.number] = Tiers.of(layout, layer, count)
                progress("Pinning experts", done, len(planned))
        if self.pinned.copied_bytes:
            _log.warning(
                "The driver would not pin the model's file in place, so %s of weights were copied.",
                format_bytes(self.pinned.copied_bytes),
            )
        return slots
