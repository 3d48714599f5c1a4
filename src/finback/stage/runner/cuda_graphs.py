"""CUDA graphs, which replay the thousand kernel launches of a decode or a short prompt as one.

A step is captured as a list of *segments*: one CUDA graph, unless some of its work needs the host.
ROCm runs the same code as HIP graphs.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from finback.stage.runner.footprint import GRAPH_SIZES

Segments = list[Callable[[], None]]


def graph_sizes(chunk: int) -> list[int]:
    """The step sizes to capture, through the first that holds a whole chunk."""
    smaller = [size for size in GRAPH_SIZES if size < chunk]
    return list(GRAPH_SIZES[: len(smaller) + 1])


class GraphRecorder:
    """Captures CUDA graphs into one memory pool.

    They share their scratch, so a replay's outputs last only until the next replay.
    """

    def __init__(self) -> None:
        self._pool: Any = None
        self._segments: Segments = []
        self._graph: torch.cuda.CUDAGraph | None = None

    @contextmanager
    def capturing(self) -> Iterator[Segments]:
        """Record the current CUDA stream. Calling the segments in order replays the block."""
        segments: Segments = []
        self._segments = segments
        self._begin()
        try:
            yield segments
        finally:
            self._end()
            self._segments = []

    def on_host(self, work: Callable[[], None]) -> None:
        """Run work that reads the device: now, or in a capture at this point of every replay."""
        if self._graph is None:
            work()
        else:
            self._end()
            self._segments.append(work)
            self._begin()

    def _begin(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        # Another model may be running in another thread.
        self._graph.capture_begin(self._pool, capture_error_mode="thread_local")

    def _end(self) -> None:
        graph, self._graph = self._graph, None
        if graph is not None:
            graph.capture_end()
            self._pool = graph.pool()
            self._segments.append(graph.replay)
