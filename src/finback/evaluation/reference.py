"""Runs a prompt through the reference backend, with one layer in memory at a time.

Each layer is a stage of its own, which is read from the files, run once and closed. So the pass
fits wherever the model did, and covers the layers that workers ran too. Its f32 shows how large the
activations that the GPU's kernels hold in f16 really are, even beyond f16's range.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, cast

from torch import Tensor

from finback.core.batch import Span, pages_for
from finback.core.placement import LOCAL, Capacity, Placement, StagePlacement
from finback.core.progress import Progress
from finback.evaluation.agreement import Logits
from finback.ops.backend import REFERENCE
from finback.ops.interface import Ops
from finback.stage.footprint import StageFootprint
from finback.stage.lane import Lane
from finback.stage.local import LocalStage
from finback.weights.checkpoint import Checkpoint

_TAKE_INPUTS = ("linear", "moe", "attend", "indexer_topk")  # as their first argument
_GIVE_INPUTS = ("window_kv",)


@dataclass(frozen=True, order=True)
class Peak:
    """The largest magnitude of an activation, and where it arose."""

    value: float
    place: str


def run_reference(
    checkpoint: Checkpoint, placement: Placement, tokens: Sequence[int], progress: Progress
) -> tuple[Logits, Peak]:
    """Compute a prompt's logits in the memory of a `placement`, whose model must be closed."""
    checkpoint, count = replace(checkpoint, drafter=None), len(tokens)
    capacity = Capacity(ctx=count, chunk=count, slots=1, pages=pages_for(count))
    parts = _single_layers(checkpoint.config.layers)
    lane = Lane(_device_for(checkpoint, parts, capacity, placement))
    pages = tuple(range(capacity.pages))
    span = Span(slot=0, start=0, tokens=tokens, pages=pages, wants_logits=True)
    hidden, peaks = None, []
    for done, part in enumerate(parts):
        progress("Running the reference", done, len(parts))
        stage = LocalStage(checkpoint, replace(part, device=str(lane.device)), capacity, lane=lane)
        with closing(stage):
            watched = _PeakOps(stage.runner.model.ops, "the head" if part.head else f"layer {done}")
            with stage.runner.through(cast(Ops, watched)):
                step = stage.step([span], hidden)
            logits, hidden = step.result()[0].logits, step.hidden
        peaks.append(watched.peak)
    assert logits is not None
    return Logits.of(logits), max(peaks)


def _single_layers(layers: int) -> list[StagePlacement]:
    """A stage for each layer, and one for the head."""
    return [
        StagePlacement(
            device="cpu",
            layers=range(first, min(first + 1, layers)),
            embedding=first == 0,
            head=first == layers,
            backend=REFERENCE.name,
            bytes=0,
            budget=0,
        )
        for first in range(layers + 1)
    ]


def _device_for(
    checkpoint: Checkpoint, parts: list[StagePlacement], capacity: Capacity, placement: Placement
) -> str:
    """A GPU of this node whose plan had room for the largest part, or else the CPU."""
    footprints = [StageFootprint.of(checkpoint, part) for part in parts]
    needed = max(f.weights() + f.kv_cache(capacity) + f.scratch(capacity) for f in footprints)
    gpus = (stage for stage in placement.stages if stage.node == LOCAL and stage.device != "cpu")
    return next((stage.device for stage in gpus if stage.bytes >= needed), "cpu")


class _PeakOps:
    """Stands in for a stage's `Ops`, and keeps the largest *input*, in `ops.interface`'s sense."""

    def __init__(self, ops: Ops, place: str) -> None:
        self.peak = Peak(0.0, place)
        self._ops = ops
        self._place = place

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(*args: Any, **options: Any) -> Any:
            if name in _TAKE_INPUTS:
                self._note(args[0], name)
            result = getattr(self._ops, name)(*args, **options)
            if name in _GIVE_INPUTS:
                self._note(result, name)
            return result

        return call

    def _note(self, values: Tensor, op: str) -> None:
        largest = float(values.abs().max())
        found = Peak(math.inf if math.isnan(largest) else largest, f"{op} in {self._place}")
        self.peak = max(self.peak, found)
