"""One layer's routed experts when some are cold: when to fetch which, and on what stream.

| Step | Fetches | Changes the hot set |
|---|---|---|
| Small | One guess a layer ahead, then the misses; if it routes by token, those early | Yes |
| Medium | The misses | No |
| Large | Every cold expert, a layer ahead of its use | No |
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from finback.core.batch import MAX_GRAPH_TOKENS
from finback.model.weights import ExpertPredictor
from finback.ops.interface import Ops
from finback.ops.operands import Experts, Router, Routing, Step
from finback.ops.triton.launcher import Launcher
from finback.ops.triton.residency import Residency, fetch, plan_guess, plan_moves, rehome
from finback.stage.offload.ring import Ring
from finback.weights.checkpoint import TensorInfo

STREAMING_ROWS = 1024  # from here nearly all experts are used, and there is work to hide behind


@dataclass(frozen=True)
class Unpinned:
    """Experts that only the host can read."""

    tensors: Sequence[TensorInfo]
    ring: Ring
    on_host: Callable[[Callable[[], None]], None]  # runs work now, or between a graph's segments


@dataclass(kw_only=True)
class CachedExperts:
    launch: Launcher
    pool: Experts  # its homes and its staging area; the slots in between are other layers'
    residency: Residency
    staging: int  # the first slot of the area that this layer borrows; the next uses the other
    source: Sequence[Tensor] | Unpinned
    copy_stream: torch.cuda.Stream
    following: CachedExperts | None = None
    min_trust: float | None = None  # that repays fetching a guess at this layer; None: no guesses
    _arrival: torch.cuda.Event | None = field(default=None, init=False)
    _guessed_for: Step | None = field(default=None, init=False)

    def prepare(self, router: Router, step: Step) -> None:
        if len(step.tokens) >= STREAMING_ROWS:
            self._fetch_ahead(None, step)
            if self.following:
                self.following._fetch_ahead(None, step)
        elif router.table is not None:
            self._fetch_ahead(router.table, step)

    def apply(
        self, ops: Ops, x: Tensor, routing: Routing, step: Step, guess: ExpertPredictor
    ) -> Tensor:
        guessed, self._guessed_for = self._guessed_for is step, None
        arrival, self._arrival = self._arrival, None
        main, copying = torch.cuda.current_stream(), self.copy_stream
        following = self.following if len(x) <= MAX_GRAPH_TOKENS else None
        if following and following.min_trust is None:
            following = None

        if arrival is None:
            self._plan(routing.experts, step, guessed=guessed)
        ready = None
        if guessed or following:
            # Beside the fetch of the misses. The copy stream has this layer's guess in its queue.
            copying.wait_stream(main)
            with torch.cuda.stream(copying):
                if guessed:
                    rehome(self.launch, self.pool, self.residency.guess)
                if following:
                    following._plan_guess(guess(), step)
                ready = copying.record_event()
        if arrival is None:
            self.move()
        else:
            main.wait_event(arrival)
        if following:
            following._fetch_guess()
        if ready is not None:  # the guess has arrived, and nothing still reads the streams
            main.wait_event(ready)
        return ops.moe(x, self.pool, routing)

    def move(self) -> None:
        """Carry out the planned moves."""
        source, moves = self.source, self.residency.moves
        if not isinstance(source, Unpinned):
            fetch(self.launch, source, self.pool, moves)
            return

        if self.launch.compile_only:  # there is no plan to read
            fetch(self.launch, [self.pool.gate.data] * 3, self.pool, moves)
            return

        def through_the_ring() -> None:
            count, *pairs = moves.tolist()
            source.ring.stream(
                source.tensors,
                pairs[: 2 * count : 2],
                lambda group, parts: fetch(self.launch, parts, self.pool, moves, group),
            )

        source.on_host(through_the_ring)

    def _fetch_ahead(self, table: Tensor | None, step: Step) -> None:
        if self._arrival is not None or isinstance(self.source, Unpinned):
            return
        # By now the last layer to borrow the same staging area has been queued.
        self.copy_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.copy_stream):
            self._plan(None if table is None else table.index_select(0, step.tokens), step)
            self.move()
            self._arrival = self.copy_stream.record_event()

    def _plan(self, chosen: Tensor | None, step: Step, *, guessed: bool = False) -> None:
        adapts = len(step.tokens) <= MAX_GRAPH_TOKENS
        plan_moves(
            self.launch, self.residency, chosen, step, self.staging, adapts=adapts, guessed=guessed
        )

    def _plan_guess(self, likely: Tensor, step: Step) -> None:
        assert self.min_trust is not None
        plan_guess(self.launch, self.residency, likely, step, self.staging, self.min_trust)
        self._guessed_for = step

    def _fetch_guess(self) -> None:
        """Takes the bus when the layer before has its misses, and its own staging area is free."""
        assert not isinstance(self.source, Unpinned)
        self.copy_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.copy_stream):
            fetch(self.launch, self.source, self.pool, self.residency.guess)
