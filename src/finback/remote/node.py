"""What a coordinator and a worker do alike: survey the machine, and load layers on it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

from finback.core.placement import Capacity, LayerRange, Placement
from finback.core.progress import Progress
from finback.doctor.first_load import with_proven_kernels
from finback.hardware.bandwidth import with_bandwidths
from finback.hardware.devices import Hardware, probe
from finback.planner.options import Options
from finback.planner.preflight import load_or_plan_again, place, usable
from finback.stage.assemble import opening
from finback.stage.local import LocalStage
from finback.weights.checkpoint import Checkpoint

Owner = TypeVar("Owner")


@dataclass(frozen=True)
class ThisNode:
    """This process as a node of a cluster: its model files and its own options."""

    checkpoint: Checkpoint
    options: Options

    def survey(self, *, measure: bool) -> Hardware:
        """Find the usable devices, and with `measure` time their memory and their buses."""
        found = probe(self.options.named_devices, self.checkpoint.pinnable_files)
        hardware = usable(found, self.options)
        return with_bandwidths(hardware) if measure else hardware

    def load(
        self,
        layer_range: LayerRange,
        capacity: Capacity,
        roundings: bool,
        progress: Progress,
        adopt: Callable[[Placement, list[LocalStage]], Owner],
        planned: Placement | None = None,
    ) -> Owner:
        """Load a range of layers, as `planned` if given, and return the owner that `adopt` makes.

        If memory runs out, it plans once more with what is free then. `adopt` is a callback because
        it allocates too, and so belongs to the attempt that is undone and repeated.
        """
        options = replace(self.options, roundings=roundings)

        def plan() -> Placement:
            return place(self.checkpoint, options, layer_range, capacity).placement

        def start(placement: Placement) -> Owner:
            check = options.kernel_check
            placement = with_proven_kernels(self.checkpoint, placement, progress, check=check)
            with opening(
                self.checkpoint,
                placement,
                roundings=roundings,
                expert_profile=options.profile_path,
                progress=progress,
            ) as stages:
                return adopt(placement, stages)

        return load_or_plan_again(start, planned or plan(), plan)
