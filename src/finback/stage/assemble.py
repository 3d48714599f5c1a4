"""From a placement to running stages."""

import itertools
from contextlib import ExitStack
from pathlib import Path

from finback.core.placement import Placement
from finback.core.progress import Progress, no_progress
from finback.stage.experts.profile import read_profile
from finback.stage.interface import Stage
from finback.stage.lane import Lane
from finback.stage.local import LocalStage
from finback.stage.pipeline import Pipeline
from finback.weights.checkpoint import Checkpoint


def open_stages(
    checkpoint: Checkpoint,
    placement: Placement,
    *,
    roundings: bool = True,
    expert_profile: Path | None = None,
    progress: Progress = no_progress,
) -> Stage:
    """Opens all of a placement's stages, or none."""
    if expert_profile:
        read_profile(expert_profile)  # a wrong file is refused before any weights load
    stages = []
    with ExitStack() as undo:
        for device, parts in itertools.groupby(placement.stages, lambda part: part.device):
            lane = Lane(device)
            for part in parts:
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
        whole: Stage = stages[0] if len(stages) == 1 else Pipeline(stages)
        undo.pop_all()
    return whole
