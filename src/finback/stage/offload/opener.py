"""Sets up each offloaded layer over the expert cache's buffer: its staging and its tables."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from triton import cdiv

from finback.ops.interface import CAPTURE_PRIORITY
from finback.ops.triton.launcher import Launcher
from finback.ops.triton.residency import DECAY, HORIZON_STEPS, NO_ANCHORS, Costs, Residency, Staging
from finback.ops.triton.transfers import experts_over
from finback.stage.lane import SideLane
from finback.stage.offload.footprint import CacheLayout
from finback.stage.offload.host import HostExperts
from finback.stage.offload.layer import CachedExperts
from finback.stage.offload.loans import Loans
from finback.stage.offload.source import ExpertSource
from finback.weights.checkpoint import Checkpoint


class LayerOpener:
    """Holds what the layers of one cache share, and opens each with no expert hot."""

    def __init__(
        self,
        *,
        checkpoint: Checkpoint,
        layout: CacheLayout,
        launch: Launcher,
        memory: Tensor,
        host: HostExperts,
        loans: Loans,
        lookups: Tensor,
    ) -> None:
        self._checkpoint = checkpoint
        self._config = checkpoint.config
        self._layout = layout
        self._launch = launch
        self._memory = memory
        self._host = host
        self._loans = loans
        self._lookups = lookups
        self._device = memory.device
        self._copy_lane = SideLane(self._device, priority=CAPTURE_PRIORITY - 1)
        self._costs = self._on_device(Costs(), torch.float32)

    def open(self, row: int, source: ExpertSource, uses: Sequence[int]) -> CachedExperts:
        """The layer in this row of the layout, whose experts have been used so often before."""
        config, layout, memory = self._config, self._layout, self._memory
        layer = layout.layers[row]

        def staging(even: range, odd: range) -> Staging:
            first, second = layer.slots_within(even), layer.slots_within(odd)
            return Staging(first.start, second.start, min(len(first), len(second)))

        small = staging(layout.small_area, layout.small_area)
        medium, large = (
            staging(*(layout.large_area(turn, fetches_all=every) for turn in (row, row + 1)))
            for every in (False, True)
        )
        size = layer.expert_bytes
        records = memory[: len(memory) // size * size].view(-1, size)
        formats = [tensor.format for tensor in self._checkpoint.routed_experts(layer.number)]
        in_slots = experts_over(records, formats, config.expert_size, config.hidden_size)
        tranches = cdiv(layer.experts, min(small.room, medium.room))
        return CachedExperts(
            launch=self._launch,
            in_slots=replace(in_slots, limit=config.layer(layer.number).expert_limit),
            residency=self._empty_residency(row, uses, tranches),
            experts_used=config.experts_used,
            most_cold=layer.experts - len(layout.kept_slots(layer)),
            prefetch_slot=layer.slots_within(layout.prefetch_area(row))[0],
            small=small,
            medium=medium,
            large=large,
            source=source,
            copy_lane=self._copy_lane,
        )

    def _empty_residency(self, row: int, uses: Sequence[int], tranches: int) -> Residency:
        layer = self._layout.layers[row]
        experts = layer.experts
        # Each expert starts at the heat that it would settle at, if it went on being used as often.
        heat_per_use = self._config.experts_used / (1 - DECAY) / max(sum(uses), 1)
        recent_per_use = min(self._config.experts_used * HORIZON_STEPS / max(sum(uses), 1), 1)
        shape = (
            tranches,
            4 * cdiv(experts + 1, 4),
        )  # so that kernels are compiled alike for all rows
        slots = torch.full(shape, -1, dtype=torch.int32, device=self._device)
        anchored = self._host.tiers[layer.number].anchored
        return Residency(
            hot_slot=self._loans.hot_slot[row, :experts],
            host_slot=self._on_device(self._host.host_slots[layer.number]),
            heat=self._on_device([heat_per_use * use for use in uses], torch.float32),
            recent=self._on_device([recent_per_use * use for use in uses], torch.float32),
            uses=self._on_device(uses, torch.int64),
            lookups=self._lookups[row],
            on_cpu=self._on_device([-1] * experts),
            cpu_seconds=self._on_device([0], torch.float32),
            costs=self._costs,
            slots=slots[:, : experts + 1],
            moves=self._on_device([0] * (1 + 2 * experts)),
            prefetch=self._on_device([0, -1, 0, -1]),
            accuracy=self._on_device([1.0], torch.float32),
            vacant=self._loans.vacant[row, :experts],
            anchors=self._layout.hot_slots[layer.number][-anchored] if anchored else NO_ANCHORS,
        )

    def _on_device(self, values: Sequence[float], dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self._device)
