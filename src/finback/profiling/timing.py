"""Stands in for a stage's `Ops` during one step, and times each kind of call."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any

import torch

from finback.ops.interface import CAPTURE_PRIORITY, Ops
from finback.profiling.report import OpTime
from finback.profiling.work import Formulas, Work
from finback.stage.lane import Lane
from finback.stage.runner.cuda_graphs import GraphRecorder

REPLAYS = 7

Mark = Any  # a reading of the host's clock, or on a GPU an event


@dataclass
class _Calls:
    """The calls of one op and variant, over all layers."""

    works: list[Work] = field(default_factory=list)
    marks: list[tuple[Mark, Mark]] = field(default_factory=list)
    again: list[Callable[[], object]] = field(default_factory=list)


class TimedOps:
    """An `Ops` that times calls as they are made, or with `replay` afterwards in CUDA graphs.

    A small step's kernels are shorter than their launches, so only a graph shows their time. That
    keeps every call's operands alive, which a large step could not afford.
    """

    def __init__(self, ops: Ops, formulas: Formulas, lane: Lane, *, replay: bool) -> None:
        self._ops = ops
        self._formulas = formulas
        self._lane = lane
        self._replay = replay
        self._calls: dict[tuple[str, str], _Calls] = defaultdict(_Calls)

    def __getattr__(self, name: str) -> Any:
        if hasattr(self._formulas, name):
            return partial(self._call, name)
        return getattr(self._ops, name)

    def times(self) -> list[OpTime]:
        """The totals of each op and variant. The step must have finished."""
        with self._lane.current():
            self._lane.drain()
            kinds = self._calls.values()
            if self._replay:
                seconds = self._replayed()
            else:
                seconds = [sum(self._between(*pair) for pair in calls.marks) for calls in kinds]
            return list(map(_total, self._calls, kinds, seconds))

    def _call(self, name: str, *args: object, **options: object) -> object:
        call = partial(getattr(self._ops, name), *args, **options)
        begun = self._mark()
        result = call()
        ended = self._mark()
        work = getattr(self._formulas, name)(result, *args, **options)
        calls = self._calls[name, work.variant]
        calls.works.append(work)
        calls.marks.append((begun, ended))
        if self._replay:
            calls.again.append(call)
        return result

    def _replayed(self) -> list[float]:
        """The median seconds of each kind of call, replayed in a CUDA graph of its own."""
        recorder, graphs = GraphRecorder(), []
        with torch.cuda.stream(torch.cuda.Stream(self._lane.device, priority=CAPTURE_PRIORITY)):
            for calls in self._calls.values():
                with recorder.capturing() as replay:
                    for call in calls.again:
                        call()
                graphs.append(replay)
        # Kinds alternate, so each finds its weights as far from the GPU's cache as a step does.
        marks = [self._mark()]
        for graph in graphs * REPLAYS:
            graph()
            marks.append(self._mark())
        self._lane.drain()
        seconds = [self._between(*pair) for pair in pairwise(marks)]
        return [statistics.median(seconds[kind :: len(graphs)]) for kind in range(len(graphs))]

    def _mark(self) -> Mark:
        if self._lane.cuda_stream is None:
            return time.perf_counter()
        return self._lane.cuda_stream.record_event(torch.cuda.Event(enable_timing=True))

    def _between(self, begun: Mark, ended: Mark) -> float:
        if self._lane.cuda_stream is None:
            return float(ended - begun)
        return float(begun.elapsed_time(ended) / 1e3)


def _total(kind: tuple[str, str], calls: _Calls, seconds: float) -> OpTime:
    weights = sum(work.weight_bytes() for work in calls.works)
    return OpTime(
        op=kind[0],
        variant=kind[1],
        calls=len(calls.works),
        seconds=seconds,
        bytes=weights + sum(work.other_bytes for work in calls.works),
        weight_bytes=weights,
        flops=sum(work.flops for work in calls.works),
    )
