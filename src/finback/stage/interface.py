"""What the engine sees of a stage. Imports no torch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from finback.core.batch import Batch, SpanResult
from finback.core.placement import ExpertReport

if TYPE_CHECKING:
    from finback.model.forward import HiddenStates


class StepFuture(Protocol):
    """A step that has been launched."""

    @property
    def hidden(self) -> HiddenStates | None:
        """The next stage's input, or None after the head. Valid until this stage's next step."""

    def result(self) -> list[SpanResult]:
        """Wait for the step. One result for each span; all are empty before the head."""


class Stage(Protocol):
    def step(self, batch: Batch, hidden: HiddenStates | None = None) -> StepFuture:
        """Launch a step without waiting for the device. Steps run in the order of the calls.

        A lone stage on the CPU has no queue, and does the work in the call.

        `hidden` is None for the stage that holds the embedding, and required by any other.
        """

    def peak_bytes(self) -> int:
        """The most memory that the process has held on this stage's device."""

    def expert_report(self) -> ExpertReport:
        """May be called from any thread."""

    def close(self) -> None:
        """Free everything. Closing twice is harmless."""


@dataclass(frozen=True)
class Outage:
    reason: str
    deadline: float  # by `time.monotonic`: until when requests should wait for it to end


@runtime_checkable
class Recoverable(Protocol):
    """A stage that can lose a part and get another. Until then, steps raise `WorkerLostError`."""

    def outage(self) -> Outage | None:
        """None while every part is there. May be called from any thread."""

    def resume(self) -> None:
        """Take steps again. None may be under way, and every sequence must start over."""

    def disconnect(self) -> None:
        """Fail the steps that other processes have, ahead of `close`. From any thread."""
