"""Workers as stages, and the pipeline that holds them as one stage that can recover."""

import gc
from contextlib import ExitStack

from finback.core.batch import Batch, Span
from finback.core.errors import WorkerLostError
from finback.core.pausable import Pausable, finish
from finback.core.placement import ExpertReport
from finback.model.forward import HiddenStates
from finback.ops.operands import Interleaving
from finback.remote.registry import Seat, WorkerRegistry
from finback.stage.interface import Outage, StageHealth, StepFuture
from finback.stage.lane import Lane
from finback.stage.local import LocalStage
from finback.stage.pipeline.interface import PipelineStage, StepInputs
from finback.stage.pipeline.lane_stages import Shapes
from finback.stage.pipeline.pipeline import Pipeline


class RemoteStage:
    """A worker's layers as a member of the coordinator's pipeline.

    A replacement has none of the lost worker's KV cache, so it gets no step before `resume`.
    """

    input_shape = None

    def __init__(self, seat: Seat) -> None:
        self.lane = Lane("cpu")
        self.failure: str | None = None  # a lost worker fails its own steps
        self.peer = seat.peer
        self._seat = seat
        self._stage_count = len(self.peer.placement.stages) if self.peer.placement else 0

    def resume(self) -> None:
        if (peer := self._seat.peer).ready:
            self.peer = peer

    @property
    def has_head(self) -> bool:
        return self.peer.layer_range is not None and self.peer.layer_range.head

    def launch(
        self, batch: Batch, receive: StepInputs, interleaving: Interleaving | None
    ) -> Pausable[StepFuture]:
        return self.peer.launch(batch, receive, background=interleaving is not None)

    def restore(self, span: Span, *, background: bool = False) -> StepFuture:
        finish(self.peer.restore([span], background=background))
        return StepFuture(wait=list)

    def peak_bytes(self) -> int:
        """The peak that the worker last reported."""
        return self.peer.usage.peak_bytes

    def health(self) -> tuple[StageHealth, ...]:
        """Describe the stages that the first worker placed, by the latest worker's last report."""
        peer = self._seat.peer  # an idle engine has not yet resumed with a replacement
        usage = peer.usage
        peaks = usage.stage_peaks
        if len(peaks) != self._stage_count:  # a replacement may have other devices
            peaks = (usage.peak_bytes,) * self._stage_count
        return tuple(StageHealth(peer.ready, peak) for peak in peaks)

    def expert_report(self) -> ExpertReport:
        return self.peer.usage.experts

    def close(self) -> None:
        """Do nothing, since the registry owns the link."""


class Cluster:
    """The coordinator's stages and the workers' as one `Stage`. `services` close with it."""

    def __init__(
        self,
        local: list[LocalStage],
        remote: list[RemoteStage],
        registry: WorkerRegistry,
        own_head: bool,
        shapes: Shapes,
    ) -> None:
        before = len(local) - 1 if own_head else len(local)
        members: list[PipelineStage] = [*local[:before], *remote, *local[before:]]
        self.services = ExitStack()
        self.weights = registry.weights  # the identity of each part of the model
        self._pipeline = Pipeline(members, shapes=shapes)
        self._remote = remote
        self._registry = registry

    def step(
        self, batch: Batch, hidden: HiddenStates | None = None, *, background: bool = False
    ) -> StepFuture:
        for stage in self._remote:
            if stage.peer.link.lost:
                raise WorkerLostError(stage.peer.loss)
        return self._pipeline.step(batch, hidden, background=background)

    def restore(self, span: Span, *, background: bool = False) -> StepFuture:
        return self._pipeline.restore(span, background=background)

    def outage(self) -> Outage | None:
        return self._registry.outage()

    def resume(self) -> None:
        for stage in self._remote:
            stage.resume()
        # A lost step's futures, error and frames form a cycle, which holds its tensors and the old
        # link. Beside torch's million objects, Python would collect it only dozens of losses later.
        gc.collect()

    def disconnect(self) -> None:
        self._registry.disconnect()

    @property
    def failure(self) -> str | None:
        return self._pipeline.failure

    def peak_bytes(self) -> int:
        return self._pipeline.peak_bytes()

    def health(self) -> tuple[StageHealth, ...]:
        stages: list[StageHealth] = []
        for member, health in zip(self._pipeline.stages, self._pipeline.health(), strict=True):
            stages += member.health() if isinstance(member, RemoteStage) else [health]
        return tuple(stages)

    def expert_report(self) -> ExpertReport:
        return self._pipeline.expert_report()

    def close(self) -> None:
        try:
            self.disconnect()
            self.services.close()
        finally:
            self.unload()

    def unload(self) -> None:
        """Free the coordinator's stages, and leave the workers connected."""
        self._pipeline.close()
