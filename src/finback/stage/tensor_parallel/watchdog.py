"""Notices a step that hangs while every rank's process lives and sends its heartbeats.

A step is launched in *bursts*, from one pause to the next. Each gets a few seconds, and more in
proportion to its work, since ending a split that was only slow is worse than noticing late.
"""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from finback.core.batch import Batch
from finback.stage.lane import Lane
from finback.stage.runner.footprint import PROMPT_GRAPH_SIZES
from finback.stage.tensor_parallel.exchange import Exchange

STALL_SECONDS = 8.0

# These are estimates for an old GPU on a single lane of PCIe.
_SECONDS_A_TOKEN_AND_LAYER = 2e-4
_DOUBLING_DEPTH = 2**17  # at which the indexer adds as much again
_SECONDS_A_RESTORED_TOKEN = 1e-5
_SECONDS_A_DISK_ROW = 1e-4  # of Engram's, on a slow SSD
# Nothing bounds a CPU's speed, but the other ranks have about as much to do as this one.
_WAITING_A_CPU_SECOND = 4


def allowance(batch: Batch, layers: int, *, pauses: bool, disk_rows: int = 0) -> float:
    """The seconds that one burst of a step may take. One that `pauses` does so after each layer.

    A burst may wait for all of the step's Engram rows, of which the ranks read `disk_rows` a token.
    """
    tokens = sum(len(span.tokens) for span in batch)
    unbroken = min(tokens, PROMPT_GRAPH_SIZES[-1]) if pauses else tokens  # a graph has no pauses
    depth = max((span.end for span in batch), default=0)
    work = max(tokens, unbroken * layers) * (1 + depth / _DOUBLING_DEPTH)
    restored = sum(span.start for span in batch if span.restore)
    reading = restored * _SECONDS_A_RESTORED_TOKEN + tokens * disk_rows * _SECONDS_A_DISK_ROW
    return STALL_SECONDS + work * _SECONDS_A_TOKEN_AND_LAYER + reading


@dataclass
class _Burst:
    """Work that needs the other ranks, from when its inputs are there. A CPU's has no events."""

    allowed: float
    edits: list[Future[Any]]
    begun: torch.cuda.Event | None
    ended: torch.cuda.Event | None = None
    launched: bool = False
    seconds: float = 0.0

    @property
    def done(self) -> bool:
        return self.launched and (self.ended is None or self.ended.query())


class Watchdog:
    """Times the leader's bursts. The lane's thread launches them, and the supervisor's looks."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._bursts: deque[_Burst] = deque()

    @contextmanager
    def timing(self, lane: Lane, batch: Batch, seconds: float) -> Iterator[None]:
        """Give so many seconds to what the block launches of a step."""
        burst = _Burst(seconds, [span.late_edit for span in batch if span.late_edit], lane.mark())
        self._bursts.append(burst)
        try:
            yield
        finally:
            burst.ended = lane.mark()
            burst.launched = True

    def overdue(self, elapsed: float) -> float | None:
        """Count `elapsed` seconds against the oldest burst. Returns its total if that is too long.

        Waiting for an earlier stage, or for a logits edit from the engine, is no rank's fault.
        """
        bursts = self._bursts
        while bursts and bursts[0].done:
            bursts.popleft()
        if not bursts or not all(edit.done() for edit in bursts[0].edits):
            return None
        burst = bursts[0]
        if burst.begun is None and not self._exchange.waiting:
            burst.allowed += _WAITING_A_CPU_SECOND * elapsed
        elif burst.begun is None or burst.begun.query():
            burst.seconds += elapsed
        return burst.seconds if burst.seconds > burst.allowed else None
