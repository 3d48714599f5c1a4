"""Freeing a CUDA graph spoils a capture in the same thread, so the collector must not do that."""

import gc
import weakref
from contextlib import ExitStack
from unittest.mock import Mock

import pytest
import torch

from finback.core.collector import COLLECTOR_PAUSED
from finback.stage.runner.cuda_graphs import GraphRecorder


class Owner:
    """Holds a graph in a reference cycle, as the traceback of a failed load does."""

    def __init__(self, replay):
        self.replay, self.cycle = replay, self


def capture_beside_garbage(work):
    with GraphRecorder().capturing() as earlier:
        work()
    gc.collect(0)  # so that the owner is young, and the next collection finds it
    owner = weakref.ref(Owner(earlier))
    del earlier
    with GraphRecorder().capturing() as replay:
        work()
        _crowd = [[] for _ in range(10 * gc.get_threshold()[0])]
        assert owner() is not None
    assert gc.isenabled()
    return replay


def test_no_garbage_is_collected_during_a_capture(monkeypatch):
    graph = Mock(["capture_begin", "capture_end", "pool", "replay"])
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: graph)
    capture_beside_garbage(lambda: None)


@pytest.mark.gpu
def test_a_capture_beside_a_dead_graph_replays():
    with torch.cuda.stream(torch.cuda.Stream()):
        count = torch.zeros(1, device="cuda")
        count.add_(1)
        capture_beside_garbage(lambda: count.add_(1))()
        assert count.item() == 2


def test_pauses_may_overlap_as_those_of_two_threads_do():
    first = ExitStack()
    first.enter_context(COLLECTOR_PAUSED)
    with COLLECTOR_PAUSED:
        first.close()
        assert not gc.isenabled()
    assert gc.isenabled()
