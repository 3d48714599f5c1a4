"""Captured graphs of a stage's step, one for each of a few small row counts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from finback.model.streams import Streams
from finback.stage.inputs import Inputs
from finback.stage.results import Outputs

GRAPH_ROWS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)


@dataclass(frozen=True)
class CapturedStep:
    """Reads and writes the same tensors on every replay."""

    graph: torch.cuda.CUDAGraph
    inputs: Inputs
    streams: Streams | None
    outputs: Outputs


def graph_rows(chunk: int) -> list[int]:
    """The row counts to capture, through the first that holds a whole chunk."""
    smaller = [rows for rows in GRAPH_ROWS if rows < chunk]
    return list(GRAPH_ROWS[: len(smaller) + 1])


def capture_steps(
    run: Callable[[Inputs, Streams | None], Outputs],
    examples: Sequence[tuple[Inputs, Streams | None]],
) -> list[CapturedStep]:
    """Capture `run` on the current stream, for examples in ascending size.

    The graphs share their scratch, so a replay's outputs last only until the next replay of any.
    """
    pool, captured = torch.cuda.graph_pool_handle(), []
    for inputs, streams in reversed(examples):  # smaller graphs fit in the largest one's blocks
        graph = torch.cuda.CUDAGraph()
        # Another model may be running in another thread.
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            outputs = run(inputs, streams)
        finally:
            graph.capture_end()
        captured.append(CapturedStep(graph, inputs, streams, outputs))
    return captured[::-1]
