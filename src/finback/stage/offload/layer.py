"""One offloaded MoE layer: when it fetches which cold experts, and on which CUDA stream.

| Step | Fetches | The CPU takes some | Changes the hot set |
|---|---|---|---|
| Small | One predicted expert a layer ahead, then the misses (early, by token id) | Yes | Yes |
| Medium | The misses | While it has the GPU's bits | Fills its vacancies |
| Large | Every cold expert, from the layer's start or a layer ahead | No | No |

Misses that outnumber a staging area's slots come in *tranches*. The MoE runs once for each, on
that tranche's experts alone. A job's result does not depend on the others', so no bit changes.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from torch import Tensor

from finback.core.batch import MAX_GRAPH_TOKENS
from finback.model.weights import ExpertPredictor
from finback.ops.interface import Ops
from finback.ops.operands import Experts, Router, Routing, Step
from finback.ops.triton.handover import Handover, hand_over, take_back
from finback.ops.triton.launcher import Launcher
from finback.ops.triton.residency import (
    Residency,
    Staging,
    count_uses,
    plan_all,
    plan_moves,
    plan_prefetch,
)
from finback.ops.triton.transfers import keep_tranche, promote
from finback.stage.lane import Event, SideLane
from finback.stage.offload.footprint import MIN_FETCH_ALL_TOKENS
from finback.stage.offload.source import ExpertSource


def is_small(num_tokens: int) -> bool:
    return num_tokens <= MAX_GRAPH_TOKENS


def fetches_all(num_tokens: int) -> bool:
    return num_tokens >= MIN_FETCH_ALL_TOKENS


@dataclass(frozen=True)
class Assistance:
    """A layer's way to hand jobs to the CPU."""

    handover: Handover
    layer: int  # as a request names it
    most_jobs: Callable[[int], int]  # of an expert that the CPU may take, given the step's tokens


@dataclass(kw_only=True)
class CachedExperts:
    """One layer's routed experts, of which only the hot ones stay on the GPU."""

    launch: Launcher
    in_slots: Experts  # the whole cache, as expert slots of this layer's size
    residency: Residency
    experts_used: int
    most_cold: int  # of its experts at once: all but those in the hot slots that are never lent
    prefetch_slot: int
    small: Staging  # one area, which a step's tranches use one after another
    medium: Staging  # two areas; the next layer starts in the other
    large: Staging
    source: ExpertSource
    copy_lane: SideLane  # for fetches that overlap computing; all layers share it
    next_layer: CachedExperts | None = None
    min_accuracy: float | None = None  # of predictions, for a prefetch to pay; None: predict none
    assistance: Assistance | None = None
    _planned: Event | None = field(default=None, init=False)  # on the copy lane
    _arrivals: deque[Event] = field(default_factory=deque, init=False)  # of tranches on their way
    _predicted_for: Step | None = field(default=None, init=False)

    def prepare(self, router: Router, step: Step) -> None:
        """Start the fetches that need not wait for the router, so that they overlap attention."""
        num_tokens, following = len(step.tokens), self.next_layer
        if fetches_all(num_tokens):
            if not self._arrivals:
                self._start(None, step)
            # A decode between the two layers would take the staging area that this fills.
            if (
                following
                and self._tranches(num_tokens) == following._tranches(num_tokens) == 1
                and (step.interleaving is None or step.interleaving.look_ahead())
            ):
                following._start(None, step)
        elif router.table is not None:
            self._start(router.table, step, by_token_id=True)

    def apply(
        self, ops: Ops, x: Tensor, routing: Routing, step: Step, predict: ExpertPredictor
    ) -> Tensor:
        """Fetch the misses or hand them to the CPU, and run the MoE."""
        if is_small(len(x)):
            outputs = self._run_small(ops, x, routing, step, predict)
        else:
            outputs = self._run_larger(ops, x, routing, step)
        if self.assistance and self._most_cpu_jobs(len(x)):
            take_back(self.launch, self.assistance.handover, routing, self.residency, outputs)
        return outputs

    def experts_of(self, tranche: int) -> Experts:
        """The expert slots, with the table of those that one tranche computes."""
        return replace(self.in_slots, slots=self.residency.slots[tranche])

    def pinned_experts(self) -> list[int]:
        """The experts that have host slots. This waits for the device."""
        return [n for n, slot in enumerate(self.residency.host_slot.tolist()) if slot >= 0]

    def drain(self) -> None:
        """Wait for the fetches that a dropped step has left running, and forget them."""
        self._arrivals.clear()
        self.copy_lane.drain()

    def _run_small(
        self, ops: Ops, x: Tensor, routing: Routing, step: Step, predict: ExpertPredictor
    ) -> Tensor:
        self._fetch_first_tranche(x, routing, step, predict)
        outputs = self._run_tranche(ops, x, routing, 0, None)
        for tranche in range(1, self._tranches(len(x))):
            self._fetch_tranche(tranche, len(x))
            self._run_tranche(ops, x, routing, tranche, outputs)
        return outputs

    def _run_larger(self, ops: Ops, x: Tensor, routing: Routing, step: Step) -> Tensor:
        if not self._arrivals:
            self._start(routing.experts, step)
        self._hand_over(x, routing)
        outputs, tranches = None, self._tranches(len(x))
        for tranche in range(tranches):
            self._arrivals.popleft().wait()
            outputs = self._run_tranche(ops, x, routing, tranche, outputs)
            if tranche + 2 < tranches:  # it takes the area of the tranche that was just queued
                self._send(tranche + 2, len(x))
        count_uses(self.launch, self.residency, routing.experts, step)
        assert outputs is not None
        return outputs

    def _plan(self, chosen: Tensor | None, step: Step, *, predicted: bool = False) -> None:
        """Give each of the `chosen` experts, or without any every expert, a slot or the CPU."""
        num_tokens, adapts = len(step.tokens), is_small(len(step.tokens))
        room = self._staging(num_tokens), self._tranches(num_tokens)
        if chosen is None:
            plan_all(self.launch, self.residency, step, *room)
            return
        plan_moves(
            self.launch,
            self.residency,
            chosen,
            step,
            *room,
            adapts=adapts,
            predicted=predicted,
            most_cpu_jobs=self._most_cpu_jobs(num_tokens),
        )

    def _hand_over(self, x: Tensor, routing: Routing) -> None:
        planned, self._planned = self._planned, None
        if (assistance := self.assistance) and self._most_cpu_jobs(len(x)):
            if planned:
                planned.wait()
            hand_over(
                self.launch, assistance.handover, x, routing, self.residency, assistance.layer
            )

    def _most_cpu_jobs(self, num_tokens: int) -> int:
        if self.assistance is None or fetches_all(num_tokens):
            return 0
        return self.assistance.most_jobs(num_tokens)

    def _fetch_tranche(self, tranche: int, num_tokens: int) -> None:
        """Carry out one tranche of the planned moves, on the current CUDA stream."""
        room = self._staging(num_tokens).room
        only = range(self._most_misses(num_tokens))[tranche * room : (tranche + 1) * room]
        self.source.fetch(self.launch, self.residency, self.in_slots, self.residency.moves, only)

    def _staging(self, num_tokens: int) -> Staging:
        if is_small(num_tokens):
            return self.small
        return self.large if fetches_all(num_tokens) else self.medium

    def _most_misses(self, num_tokens: int) -> int:
        if fetches_all(num_tokens):
            return self.most_cold
        return min(self.most_cold, num_tokens * self.experts_used)

    def _tranches(self, num_tokens: int) -> int:
        return math.ceil(self._most_misses(num_tokens) / self._staging(num_tokens).room)

    def _run_tranche(
        self, ops: Ops, x: Tensor, routing: Routing, tranche: int, outputs: Tensor | None
    ) -> Tensor:
        """Compute a tranche's jobs into `outputs`. The first has the hits too, and makes them."""
        computed = ops.moe(x, self.experts_of(tranche), routing)
        if outputs is None:
            return computed
        keep_tranche(self.launch, self.residency.slots[tranche], routing.experts, computed, outputs)
        return outputs

    def _start(self, chosen: Tensor | None, step: Step, *, by_token_id: bool = False) -> None:
        """Plan on the copy lane, and send a tranche to each staging area."""
        num_tokens = len(step.tokens)
        # The fork waits for the last layer that used the same staging areas: it is queued.
        with self.copy_lane.fork():
            if chosen is not None and by_token_id:
                chosen = chosen.index_select(0, step.tokens)
            self._plan(chosen, step)
            self._planned = self.copy_lane.mark()
        for tranche in range(1 if is_small(num_tokens) else min(self._tranches(num_tokens), 2)):
            self._send(tranche, num_tokens)

    def _send(self, tranche: int, num_tokens: int) -> None:
        with self.copy_lane.fork():
            self._fetch_tranche(tranche, num_tokens)
            self._arrivals.append(self.copy_lane.mark())

    def _fetch_first_tranche(
        self, x: Tensor, routing: Routing, step: Step, predict: ExpertPredictor
    ) -> None:
        """Bring a small step's first tranche, and start the next layer's prefetch."""
        predicted, self._predicted_for = self._predicted_for is step, None
        early_fetch = self._arrivals.popleft() if self._arrivals else None
        next_layer = self.next_layer
        if next_layer and next_layer.min_accuracy is None:
            next_layer = None

        if early_fetch is None:
            self._plan(routing.experts, step, predicted=predicted)
        self._hand_over(x, routing)
        ready = None
        if predicted or next_layer:
            # This overlaps the fetch of the misses, and queues behind this layer's own prefetch.
            with self.copy_lane.fork():
                if predicted:
                    promote(self.launch, self.in_slots, self.residency.prefetch)
                if next_layer:
                    next_layer._plan_prefetch(predict(), step)
                ready = self.copy_lane.mark()
        if early_fetch is None:
            self._fetch_tranche(0, len(step.tokens))
        else:
            early_fetch.wait()
        if next_layer:
            next_layer._prefetch()
        if ready is not None:
            # Then the prefetch has arrived, and the prediction has read the hidden states.
            ready.wait()

    def _plan_prefetch(self, likely: Tensor, step: Step) -> None:
        assert self.min_accuracy is not None
        slot = self.prefetch_slot
        plan_prefetch(self.launch, self.residency, likely, step, slot, self.min_accuracy)
        self._predicted_for = step

    def _prefetch(self) -> None:
        """Fetch the predicted expert, after the misses of the layer before have crossed the bus.

        By then this layer's prefetch slot is free too.
        """
        with self.copy_lane.fork():
            moves = self.residency.prefetch
            self.source.fetch_pinned(self.launch, self.residency, self.in_slots, moves, range(1))
