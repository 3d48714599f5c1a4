"""A hybrid stage's host memory and files: it opens each layer's `ExpertSource`, and owns them."""

import itertools
import logging
from collections.abc import Mapping, Sequence

import torch

from finback.core.placement import StagePlacement
from finback.core.progress import Progress
from finback.core.units import MIB, format_bytes
from finback.ops.operands import Matrix
from finback.stage.offload.disk import SLACK_BYTES, Disk, Ring, lay_out
from finback.stage.offload.footprint import CacheLayout, OffloadedLayer
from finback.stage.offload.pinning import PinnedMemory
from finback.stage.offload.rebalance import recent_uses
from finback.stage.offload.source import ExpertSource, OnHost, PinnedSource, TieredSource
from finback.stage.offload.tiers import Tiers, divide
from finback.weights.checkpoint import Checkpoint
from finback.weights.schema import EMBEDDING

SPARE_PINNED_BYTES = 384 * MIB  # for the ring, and the buffers of loading and of steps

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
        self._pinned = PinnedMemory(self._device, copies=placement.pin_copies)
        self.disk: Disk | None = None  # unless every layer is pinned whole
        self.tiers: dict[int, Tiers] = {}  # by layer, as the driver has allowed them

    def pin_embedding(self) -> Matrix | None:
        tensor = self._checkpoint.tensors[EMBEDDING]
        if pinned := self._pinned.pin([tensor]):
            rows, columns = tensor.shape
            return Matrix(tensor.format, (1, rows, columns), pinned[0].view(1, -1))
        _log.warning("The driver would not pin the embedding, so it is on %s.", self._device)
        return None

    def open(
        self, uses: Mapping[int, Sequence[int]], on_host: OnHost, progress: Progress
    ) -> dict[int, ExpertSource]:
        """Pin what the plan and the driver allow, and fill it with the most used experts."""
        layers, sources = self._layout.layers, dict[int, ExpertSource]()
        slots = self._pin(sources, progress)
        if not slots:
            return sources
        tensors = {layer.number: self._checkpoint.routed_experts(layer.number) for layer in slots}
        direct = self._placement.direct_reads
        disk = self.disk = Disk(list(itertools.chain(*tensors.values())), direct=direct)
        ring = Ring(disk, max(layer.expert_bytes for layer in slots), self._device)
        for done, (layer, matrices) in enumerate(slots.items(), 1):
            number, tiers = layer.number, self.tiers[layer.number]
            source = sources[number] = TieredSource(
                tensors[number],
                matrices,
                recent_uses(uses[number], self._layout.experts_used),
                needs_host=tiers.on_disk > 0,
                disk=disk,
                ring=ring,
                on_host=on_host,
                device=self._device,
            )
            source.load(most_used_first(uses[number])[tiers.anchored :])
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

    def close(self) -> None:
        """Stop the reads, and unpin the memory. No kernel may still be reading it."""
        if self.disk:
            self.disk.close()
            self.disk = None
        self._pinned.close()

    def _pin(
        self, whole: dict[int, ExpertSource], progress: Progress
    ) -> dict[OffloadedLayer, list[torch.Tensor]]:
        """Add the layers that are pinned whole to `whole`. Returns the others' empty host slots."""
        layout, placement = self._layout, self._placement
        planned = divide(layout, placement.pinned_bytes, whole_layers=placement.cpu_assists)
        slots, refused = {}, False
        with self._pinned.leaving_room(SPARE_PINNED_BYTES):
            for done, (layer, tiers) in enumerate(zip(layout.layers, planned, strict=True), 1):
                tensors = self._checkpoint.routed_experts(layer.number)
                count, memory = 0 if refused else tiers.pinned, None
                if count == layer.experts:
                    if pinned := self._pinned.pin(tensors):
                        members = torch.arange(count, dtype=torch.int32, device=self._device)
                        whole[layer.number] = PinnedSource(pinned, members)
                    refused = not pinned
                elif count:
                    memory = self._pinned.allocate(count * layer.expert_bytes + SLACK_BYTES)
                    refused = memory is None
                count = 0 if refused else count
                if layer.number not in whole:
                    nothing = torch.empty(0, dtype=torch.uint8, device="cpu")
                    slots[layer] = lay_out(nothing if memory is None else memory, tensors, count)
                self.tiers[layer.number] = Tiers.of(layout, layer, count)
                progress("Pinning experts", done, len(planned))
        if self._pinned.copied_bytes:
            _log.warning(
                "The driver would not pin the model's file in place, so %s of weights were copied.",
                format_bytes(self._pinned.copied_bytes),
            )
        return slots
