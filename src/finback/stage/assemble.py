"""From a placement to running stages."""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from finback.core.placement import Placement
from finback.core.progress import Progress, no_progress
from finback.stage.interface import Stage
from finback.stage.lane import Lane
from finback.stage.loading.reader import shares_host_ram
from finback.stage.local import LocalStage
from finback.stage.memory import is_out_of_memory, out_of_memory
from finback.stage.offload.profile import default_profile, read_profile
from finback.stage.pipeline.pipeline import Pipeline
from finback.weights.checkpoint import Checkpoint
from finback.weights.tensors import evict_files


def open_stages(
    checkpoint: Checkpoint,
    placement: Placement,
    *,
    roundings: bool = True,
    expert_profile: Path | None = None,
    progress: Progress = no_progress,
) -> Stage:
    """Open all of a placement's stages, or none."""
    with opening(
        checkpoint, placement, roundings=roundings, expert_profile=expert_profile, progress=progress
    ) as stages:
        return Pipeline(stages)


@contextmanager
def opening(
    checkpoint: Checkpoint,
    placement: Placement,
    *,
    roundings: bool,
    expert_profile: Path | None,
    progress: Progress,
) -> Iterator[list[LocalStage]]:
    """Open a placement's stages for the block to give to an owner. If it fails, they close."""
    if expert_profile:
        read_profile(expert_profile)  # a wrong file is refused before any weights load
    elif any(part.hybrid for part in placement.stages):
        expert_profile = default_profile()
    if any(shares_host_ram(torch.device(part.device)) for part in placement.stages):
        # A DGX Spark's driver is reported to fail or freeze when it must reclaim the page cache.
        evict_files(checkpoint.files)
    stages = []
    # A head without layers comes after other nodes' stages, and must not hold up the first lane.
    lanes = itertools.groupby(placement.stages, lambda part: (part.device, bool(part.layers)))
    with ExitStack() as undo, _reporting_lack_of_memory(placement):
        for (device, _), parts in lanes:
            lane = Lane(device)
            for part in parts:
                stage: LocalStage
                if part.followers:  # it has a lane of its own, for its own collectives
                    # This needs torch.distributed, which some builds of torch lack.
                    from finback.stage.tensor_parallel.leader import LeaderStage

                    stage = LeaderStage(
                        checkpoint, part, placement.capacity, roundings=roundings, progress=progress
                    )
                else:
                    stage = LocalStage(
                        checkpoint,
                        part,
                        placement.capacity,
                        lane=lane,
                        roundings=roundings,
                        expert_profile=expert_profile,
                        progress=progress,
                    )
                undo.callback(stage.close)
                stages.append(stage)
        for stage in stages:
            stage.reserve_scratch()
        yield stages
        undo.pop_all()


@contextmanager
def _reporting_lack_of_memory(placement: Placement) -> Iterator[None]:
    """Name the devices when lanes, scratch or the owner run out of memory. Stages do their own."""
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        devices = dict.fromkeys(part.device for part in placement.stages)
        raise out_of_memory(" or ".join(devices)) from None
