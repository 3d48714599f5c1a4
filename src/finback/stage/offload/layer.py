"""One offloaded MoE layer: when it fetches which cold experts, and on which CUDA stream.

| Step | Fetches | Changes the hot set |
|---|---|---|
| Small | One predicted expert a layer ahead, then the misses (early, if routed by token id) | Yes |
| Medium | The misses | No |
| Large | Every cold expert, a layer ahead of its use | No |
"""

from __future__ import annotations

from dataclasses import dataclass, field

from torch import Tensor

from finback.core.batch import MAX_GRAPH_TOKENS
from finback.model.weights import ExpertPredictor
from finback.ops.interface import Ops
from finback.ops.operands import Experts, Router, Routing, Step
from finback.ops.triton.launcher import Launcher
from finback.ops.triton.residency import Residency, plan_moves, plan_prefetch, promote
from finback.stage.lane import Event, SideLane
from finback.stage.offload.source import ExpertSource

# A step this large uses nearly every expert, and computes for long enough to hide their fetch.
MIN_FETCH_ALL_TOKENS = 1024


@dataclass(kw_only=True)
class CachedExperts:
    """One layer's routed experts, of which only the hot ones stay on the GPU."""

    launch: Launcher
    pool: Experts  # its hot slots and its staging area; the expert slots between are other layers'
    residency: Residency
    staging: int  # the first expert slot of the area it borrows; the next layer borrows the other
    source: ExpertSource
    copy_lane: SideLane  # for fetches that overlap computing; all layers share it
    next_layer: CachedExperts | None = None
    min_accuracy: float | None = None  # of predictions, for a prefetch to pay; None: predict none
    _early_fetch: Event | None = field(default=None, init=False)  # the end of `_fetch_early`'s work
    _predicted_for: Step | None = field(default=None, init=False)

    def prepare(self, router: Router, step: Step) -> None:
        """Start the fetches that need not wait for the router, so that they overlap attention."""
        if len(step.tokens) >= MIN_FETCH_ALL_TOKENS:
            self._fetch_early(None, step)
            # A decode between the two layers would take the staging area that this fills.
            if self.next_layer and (step.interleaving is None or step.interleaving.look_ahead()):
                self.next_layer._fetch_early(None, step)
        elif router.table is not None:
            self._fetch_early(router.table, step)

    def apply(
        self, ops: Ops, x: Tensor, routing: Routing, step: Step, predict: ExpertPredictor
    ) -> Tensor:
        """Fetch the misses, start the next layer's prefetch, and run the MoE."""
        predicted, self._predicted_for = self._predicted_for is step, None
        early_fetch, self._early_fetch = self._early_fetch, None
        next_layer = self.next_layer if len(x) <= MAX_GRAPH_TOKENS else None
        if next_layer and next_layer.min_accuracy is None:
            next_layer = None

        if early_fetch is None:
            self._plan(routing.experts, step, predicted=predicted)
        ready = None
        if predicted or next_layer:
            # This overlaps the fetch of the misses, and queues behind this layer's own prefetch.
            with self.copy_lane.fork():
                if predicted:
                    promote(self.launch, self.pool, self.residency.prefetch)
                if next_layer:
                    next_layer._plan_prefetch(predict(), step)
                ready = self.copy_lane.mark()
        if early_fetch is None:
            self.fetch_planned()
        else:
            early_fetch.wait()
        if next_layer:
            next_layer._prefetch()
        if ready is not None:
            # Then the prefetch has arrived, and the prediction has read the hidden states.
            ready.wait()
        return ops.moe(x, self.pool, routing)

    def drain(self) -> None:
        """Wait for an early fetch, which a step that was dropped in a pause leaves running."""
        if self._early_fetch is not None:
            self._early_fetch.synchronize()

    def fetch_planned(self) -> None:
        """Carry out the residency's planned moves, on the current CUDA stream."""
        self.source.fetch(self.launch, self.pool, self.residency.moves)

    def _fetch_early(self, table: Tensor | None, step: Step) -> None:
        """Fetch the cold experts that `table` gives the step's tokens, or without one, them all."""
        if self._early_fetch is not None or self.source.needs_host:
            return
        # The fork waits for the last layer that borrowed the same staging area: it is queued.
        with self.copy_lane.fork():
            self._plan(None if table is None else table.index_select(0, step.tokens), step)
            self.fetch_planned()
            self._early_fetch = self.copy_lane.mark()

    def _plan(self, chosen: Tensor | None, step: Step, *, predicted: bool = False) -> None:
        adapts = len(step.tokens) <= MAX_GRAPH_TOKENS
        plan_moves(
            self.launch,
            self.residency,
            chosen,
            step,
            self.staging,
            adapts=adapts,
            predicted=predicted,
        )

    def _plan_prefetch(self, likely: Tensor, step: Step) -> None:
        assert self.min_accuracy is not None
        plan_prefetch(self.launch, self.residency, likely, step, self.staging, self.min_accuracy)
        self._predicted_for = step

    def _prefetch(self) -> None:
        """Fetch the predicted expert, after the misses of the layer before have crossed the bus.

        By then this layer's staging area is free too.
        """
        assert not self.source.needs_host
        with self.copy_lane.fork():
            self.source.fetch(self.launch, self.pool, self.residency.prefetch)
