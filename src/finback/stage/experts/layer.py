"""One layer's routed experts when some are cold: when to fetch which, and on what stream.

| Step | Fetches | Changes the hot set |
|---|---|---|
| Small | The misses; in a layer that routes by token, while attention runs | Yes |
| Medium | The misses | No |
| Large | Every cold expert, a layer ahead of its use | No |
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from finback.ops.operands import Experts, Router, Routing, Step
from finback.ops.triton.launcher import Launcher
from finback.ops.triton.residency import Residency, fetch, plan_moves
from finback.stage.experts.ring import Ring
from finback.weights.checkpoint import TensorInfo

ADAPTING_ROWS = 64  # a longer step is a prompt's, which must not evict what decoding uses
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
    pool: Experts  # shared with other layers, apart from its `slots`
    residency: Residency
    staging: int  # the first slot of the area that this layer borrows; the next uses the other
    source: Sequence[Tensor] | Unpinned
    copy_stream: torch.cuda.Stream
    following: CachedExperts | None = None
    _arrival: torch.cuda.Event | None = field(default=None, init=False)

    def prepare(self, router: Router, step: Step) -> None:
        if len(step.tokens) >= STREAMING_ROWS:
            self._fetch_ahead(None, step)
            if self.following:
                self.following._fetch_ahead(None, step)
        elif router.table is not None:
            self._fetch_ahead(router.table, step)

    def acquire(self, routing: Routing, step: Step) -> Experts:
        if self._arrival is None:
            self._fetch(routing.experts, step)
        else:
            torch.cuda.current_stream().wait_event(self._arrival)
            self._arrival = None
        return self.pool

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
            self._fetch(None if table is None else table.index_select(0, step.tokens), step)
            self._arrival = self.copy_stream.record_event()

    def _fetch(self, chosen: Tensor | None, step: Step) -> None:
        adapts = len(step.tokens) <= ADAPTING_ROWS
        plan_moves(self.launch, self.residency, chosen, step, self.staging, adapts=adapts)
        self.move()
