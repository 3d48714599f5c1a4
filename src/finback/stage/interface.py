"""What the engine sees of a stage, behind which `load` puts a `Pipeline`. Imports no torch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from finback.core.batch import Batch, Span, SpanResult
from finback.core.placement import ExpertReport, Placement
from finback.core.saved_kv import SavedKV

if TYPE_CHECKING:
    from torch import Tensor

    from finback.model.forward import HiddenStates

PendingSaves = Callable[[], list[tuple[SavedKV, ...]]]
"""Waits for the KV cache that one stage saved in a step, and returns it span by span."""


@dataclass(frozen=True)
class StepFuture:
    """A step that has been launched, on any kind of stage.

    The saves are apart from `wait`, so that whoever needs only a step's tokens does not keep
    megabytes of KV cache alive.
    """

    wait: Callable[[], list[SpanResult]]  # blocks for the results, which lack their saves
    done: Callable[[], bool] = lambda: True  # whether `wait` would return or raise at once
    # The next stage's input, if it is on this stage's device. The device may still be writing it,
    # and this stage's next step may overwrite it.
    output: HiddenStates | None = None
    outcomes: Tensor | None = None  # after the head, its live table: see `runner/outcomes.py`
    # From a worker, in host memory: its hidden states, or after the head a copy of the outcomes.
    arriving: Future[Tensor | None] | None = None
    # Blocks for the next stage's input, if that is in another thread's hands.
    fetch_output: Callable[[], HiddenStates | None] | None = None
    saves: Sequence[PendingSaves] = ()  # one for each stage that saves, once `wait` has returned

    @property
    def hidden(self) -> HiddenStates | None:
        """The next stage's input from either source, or None after the head. May block."""
        return self.fetch_output() if self.fetch_output else self.output

    def result(self) -> list[SpanResult]:
        """Wait for the step. There is one result for each span, with no tokens before the head."""
        results = self.wait()
        if not self.saves:
            return results
        by_span = zip(*(stage_saves() for stage_saves in self.saves), strict=True)
        return [
            replace(result, saved=tuple(map(_merge_layers, zip(*by_stage, strict=True))))
            for result, by_stage in zip(results, by_span, strict=True)
        ]


def _merge_layers(parts: Sequence[SavedKV]) -> SavedKV:
    return SavedKV(
        {layer: array for part in parts for layer, array in part.pages.items()},
        {layer: array for part in parts for layer, array in part.snapshot.items()},
    )


@dataclass(frozen=True)
class StageHealth:
    """Whether one stage of a placement can take steps, and the memory that it has needed."""

    alive: bool
    peak_bytes: int  # the most that its process has held on its device


class Stage(Protocol):
    """Some layers of the model, wherever they run: one device, a worker, or a pipeline."""

    @property
    def failure(self) -> str | None:
        """Why it is broken for good, which a lost worker is not. From any thread, at once."""

    def step(
        self, batch: Batch, hidden: HiddenStates | None = None, *, background: bool = False
    ) -> StepFuture:
        """Launch a step without waiting for the device. Steps start in the order of the calls.

        A prompt step runs in the `background`, and a decode step does not.
        A `background` step may pause between its layers, and later steps that are not in the
        background then overtake it. Those must touch none of its slots, and none of the pages
        that it writes or saves. Spans that run ahead are for other steps alone: they are never in
        a background step, and never depend on an unread one.

        `hidden` is None for the stage that holds the embedding, and required by any other.
        """

    def restore(self, span: Span, *, background: bool = False) -> StepFuture:
        """Apply only a span's restore, in the order of the steps. The future has no results.

        A large restore crosses to a worker in pieces, which this writes ahead of their step.
        """

    def peak_bytes(self) -> int:
        """The most memory that the process has held on this stage's device."""

    def health(self) -> tuple[StageHealth, ...]:
        """Describe each stage of the placement, from any thread and without waiting."""

    def expert_report(self) -> ExpertReport:
        """Count the hot and cold experts and their hits. May be called from any thread."""

    def close(self) -> None:
        """Free everything. Closing twice is harmless."""


@dataclass(frozen=True)
class Outage:
    """A worker is missing, and a replacement is awaited."""

    reason: str
    deadline: float  # by `time.monotonic`: until when requests should wait for it to end


@runtime_checkable
class Recoverable(Protocol):
    """A stage that can lose a part and get another. Until then, steps raise `WorkerLostError`."""

    def outage(self) -> Outage | None:
        """The present outage, or None if there is none. May be called from any thread."""

    def resume(self) -> None:
        """Take steps again. None may be under way, and every sequence must start over."""

    def disconnect(self) -> None:
        """Fail the steps that other processes have, ahead of `close`. From any thread."""


@runtime_checkable
class Replannable(Recoverable, Protocol):
    """A stage that can also recover by changing its placement, which is an outage while it lasts.

    `ctx`, `chunk` and `slots` never change. The stage keeps its own watch on the model's files.
    """

    placement: Placement  # the last that was loaded

    def replan_due(self, idle_seconds: float) -> bool:
        """Whether to call `replan`, in an engine that has had no request for so long."""

    def replan(self) -> Placement | None:
        """Start to load a new plan and return it, or None if there is none. No step may run."""
