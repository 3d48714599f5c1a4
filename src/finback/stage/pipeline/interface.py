"""What a pipeline needs of each of its stages, be it on a device here or on a worker."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from finback.core.batch import Batch, Span
from finback.core.pausable import Pausable
from finback.core.placement import ExpertReport
from finback.model.forward import HiddenStates
from finback.ops.operands import Interleaving
from finback.stage.interface import StepFuture
from finback.stage.lane import Lane

StepInputs = Callable[[], tuple[HiddenStates | None, Tensor | None]]
"""Waits for a step's hidden states, and for the head's outcomes if its spans need another lane's.

Both come on the stage's own lane.
"""


class PipelineStage(Protocol):
    """A stage as part of a pipeline. Apart from `launch`, its methods are those of a `Stage`."""

    @property
    def lane(self) -> Lane:
        """Where it takes and leaves its hidden states."""

    @property
    def input_shape(self) -> tuple[int, ...] | None:
        """The shape of a token's hidden states as it takes them, if it is on a device here."""

    @property
    def has_head(self) -> bool: ...

    @property
    def failure(self) -> str | None:
        """Why it is broken, if what it hands on may be junk and its own futures cannot tell."""

    def launch(
        self, batch: Batch, receive: StepInputs, interleaving: Interleaving | None
    ) -> Pausable[StepFuture]:
        """Launch a step with the lane current. Only a background step has `interleaving`.

        The inputs are a function, so that a worker can be told of a step before they exist.
        """

    def restore(self, span: Span, *, background: bool = False) -> StepFuture: ...

    def peak_bytes(self) -> int: ...

    def expert_report(self) -> ExpertReport: ...

    def close(self) -> None: ...
