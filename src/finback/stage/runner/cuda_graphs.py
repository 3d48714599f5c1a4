"""CUDA graphs, which replay the thousand kernel launches of a decode or a short prompt as one.

A step is one CUDA graph. What it needs of the host, its kernels ask for through doorbells
(`ops/doorbell.py`). ROCm runs the same code as HIP graphs.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from finback.core.collector import COLLECTOR_PAUSED
from finback.stage.runner.footprint import GRAPH_SIZES

Replay = Callable[[], None]
"""Queues a CUDA graph on the current CUDA stream. The graph lives as long as this does."""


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

    @contextmanager
    def capturing(self) -> Iterator[Replay]:
        """Record the current CUDA stream. Once the block has ended, its result replays it.

        Freeing any graph inside the block spoils the capture. So the garbage collector is paused,
        and the name that takes the result must not hold the last reference to an earlier one.
        """
        with COLLECTOR_PAUSED:
            graph = torch.cuda.CUDAGraph()
            # Another model may be running in another thread.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                yield graph.replay
            finally:
                graph.capture_end()
                self._pool = graph.pool()
