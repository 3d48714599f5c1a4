"""A stage that hands over nothing that it may have computed from a changed file. Imports no torch.

A step is checked after each thing that waits for the device. So its tokens, its hidden states and
the KV cache that it saves come from the weights that were loaded. Once a write is known, no more
steps are launched.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, cast

from finback.core.batch import Batch, Span
from finback.core.errors import ModelFileError
from finback.core.placement import LOCAL, ExpertReport, Placement
from finback.stage.interface import (
    Outage,
    PendingSaves,
    Recoverable,
    Replannable,
    Stage,
    StageHealth,
    StepFuture,
)
from finback.weights.watch import FileWatch

if TYPE_CHECKING:
    from finback.model.forward import HiddenStates

Result = TypeVar("Result")


def needs_files(placement: Placement) -> bool:
    """Whether this node's steps read the model's files. Weights copied whole to a GPU do not."""
    here = [part for part in placement.stages if part.node == LOCAL]
    return any(part.device == "cpu" or part.hybrid or part.engram_bytes for part in here)


def watched(stage: Stage, placement: Placement, watch: FileWatch) -> Stage:
    """Put a loaded stage under `watch`, if it needs its files and does not watch them itself."""
    if isinstance(stage, Replannable) or not needs_files(placement):
        return stage
    kind = _WatchedCluster if isinstance(stage, Recoverable) else WatchedStage
    return kind(stage, watch)


class WatchedStage:
    """A `Stage` whose futures raise `ModelFileError` once a watched file has changed."""

    def __init__(self, inner: Stage, watch: FileWatch) -> None:
        self.inner = inner
        self._watch: FileWatch | None = watch

    @property
    def failure(self) -> str | None:
        return self.inner.failure

    def step(self, batch: Batch, hidden: HiddenStates | None = None, **options: Any) -> StepFuture:
        try:
            if watch := self._watch:
                watch.glance()
            future = self._checked(partial(self.inner.step, batch, hidden, **options), after=False)
        except ModelFileError as error:
            return StepFuture(wait=partial(_fail, str(error)))
        return replace(
            future,
            wait=partial(self._checked, future.wait),
            fetch_output=future.fetch_output and partial(self._checked, future.fetch_output),
            saves=_CheckedSaves(future.saves, self._checked),
        )

    def restore(self, span: Span, *, background: bool = False) -> StepFuture:
        return self.inner.restore(span, background=background)

    def peak_bytes(self) -> int:
        return self.inner.peak_bytes()

    def health(self) -> tuple[StageHealth, ...]:
        return self.inner.health()

    def expert_report(self) -> ExpertReport:
        return self.inner.expert_report()

    def close(self) -> None:
        self._watch = None  # a watch closes its files when its last user lets go
        self.inner.close()

    def _check(self) -> None:
        if watch := self._watch:
            watch.check()

    def _checked(self, work: Callable[[], Result], *, after: bool = True) -> Result:
        """Do `work` and check `after` it. If it fails, a changed file is the cause to report."""
        try:
            result = work()
        except Exception:
            self._check()
            raise
        if after:
            self._check()
        return result


class _WatchedCluster(WatchedStage):
    """A `WatchedStage` around a stage that is also `Recoverable`."""

    def outage(self) -> Outage | None:
        return cast(Recoverable, self.inner).outage()

    def resume(self) -> None:
        cast(Recoverable, self.inner).resume()

    def disconnect(self) -> None:
        cast(Recoverable, self.inner).disconnect()


class _CheckedSaves(Sequence[PendingSaves]):
    """A view of a future's saves that checks after each. A pipeline adds them as its step runs."""

    def __init__(self, saves: Sequence[PendingSaves], checked: Callable[..., Any]) -> None:
        self._saves = saves
        self._checked = checked

    def __len__(self) -> int:
        return len(self._saves)

    def __getitem__(self, index: Any) -> Any:
        return [partial(self._checked, save) for save in self._saves][index]


def _fail(cause: str) -> Any:
    raise ModelFileError(cause)
