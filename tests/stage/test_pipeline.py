"""Placement does not change results: any split gives the unsplit model's bits."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import torch

from finback.core.errors import DeviceError, DeviceMemoryError
from finback.ops.triton.backend import TritonOps
from finback.stage.lane import Lane
from finback.stage.local import LocalStage
from finback.stage.memory import release_memory
from finback.stage.pipeline.boundary import Boundary, Transfer
from finback.stage.pipeline.pipeline import Pipeline
from finback.weights.checkpoint import open_checkpoint
from support.golden import LOW_PRECISION, against_golden, load_golden
from support.marks import long
from support.stages import (
    CPU,
    GPU,
    capacity_for,
    logits_of,
    open_split,
    open_stage,
    place_layers,
    sampled_after,
    span,
    text,
)

on_each_device = pytest.mark.parametrize("device", [CPU, GPU], scope="module")


def a_b_a(stage, device):
    """Three requests in one slot, from a thread that did not load. B also samples."""
    length, chunk = (9, 5) if device == "cpu" else (300, 140)

    def requests():
        first = logits_of(stage, text(length), chunk)
        second = sampled_after(stage, text(2, seed=1), 2 if device == "cpu" else 20)
        return first.tolist(), second, logits_of(stage, text(length), chunk).tolist()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(requests).result()


def on_separate_lanes(path, device, cut):
    """As two devices would be, each with its own thread and a boundary between them."""
    checkpoint = open_checkpoint(path)
    parts = (place_layers(checkpoint, device, layers) for layers in (range(cut), range(cut, 6)))
    return closing(Pipeline([LocalStage(checkpoint, part, capacity_for(1024)) for part in parts]))


@pytest.fixture(scope="module")
def unsplit(mini_q2, device):
    with open_stage(mini_q2, device) as stage:
        first, _, again = results = a_b_a(stage, device)
    assert first == again
    return results


@on_each_device
@pytest.mark.parametrize("cuts", [long([1]), long([2]), [3], long([4]), long([5]), [2, 5]], ids=str)
def test_every_cut_gives_the_same_bits(mini_q2, device, unsplit, cuts):
    with open_split(mini_q2, [device] * (len(cuts) + 1), cuts) as stage:
        assert a_b_a(stage, device) == unsplit


@on_each_device
def test_a_boundary_between_lanes_changes_no_bit(mini_q2, device, unsplit):
    with on_separate_lanes(mini_q2, device, 2) as stage:
        assert a_b_a(stage, device) == unsplit


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda:0"], scope="module")
def test_copies_that_deliver_zeros_go_through_the_host(
    mini_q2, device, unsplit, monkeypatch, caplog
):
    monkeypatch.setattr(Boundary, "_copy_directly", lambda _, x: torch.zeros_like(x))
    with on_separate_lanes(mini_q2, device, 2) as stage:
        assert a_b_a(stage, device) == unsplit
    assert caplog.text.count("through host memory") == 1


def test_a_boundary_that_never_delivers_is_refused(monkeypatch):
    monkeypatch.setattr(Boundary, "send", lambda _, x: Transfer(torch.zeros_like(x), None))
    with pytest.raises(DeviceError, match="from cpu to cpu arrive damaged"):
        Boundary(Lane("cpu"), Lane("cpu"))


@pytest.mark.gpu
@pytest.mark.parametrize("devices", [("cuda:0", "cpu"), ("cpu", "cuda:0")], ids="-".join)
def test_devices_that_really_differ_meet_the_golden_logits(mini_q2, devices):
    golden = load_golden("mini-q2")
    with open_split(mini_q2, devices, [3]) as stage:
        first = logits_of(stage, golden["tokens"].tolist(), 350)
        second = sampled_after(stage, text(5), 4)
        assert torch.equal(logits_of(stage, golden["tokens"].tolist(), 350), first)
        assert sampled_after(stage, text(5), 4, slot=1) == second
    assert against_golden(first, golden, "rounded").within(LOW_PRECISION)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs of one kind")
@pytest.mark.parametrize("device", ["cuda:0"], scope="module")
@pytest.mark.parametrize("order", [(0, 1), (1, 0), (1, 1)], ids=str)
def test_a_second_gpu_gives_the_same_bits(mini_q2, device, unsplit, order):
    with open_split(mini_q2, [f"cuda:{index}" for index in order], [3]) as stage:
        assert a_b_a(stage, device) == unsplit


@pytest.mark.gpu
@pytest.mark.parametrize("while_capturing", [False, True])
def test_running_out_of_memory_frees_every_stage(mini_q2, monkeypatch, while_capturing):
    route = TritonOps.route

    def route_until_memory_ends(self, logits, router, tokens):
        in_second_stage = router.table is None
        if in_second_stage and torch.cuda.is_current_stream_capturing() == while_capturing:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return route(self, logits, router, tokens)

    release_memory(torch.device("cuda:0"))
    before = torch.cuda.memory_allocated(0)
    with monkeypatch.context() as patch:
        patch.setattr(TritonOps, "route", route_until_memory_ends)
        with pytest.raises(DeviceMemoryError, match="cuda:0 ran out of memory"):
            open_split(mini_q2, ["cuda:0"] * 2, [3])
    gc.collect()
    assert torch.cuda.memory_allocated(0) == before
    with open_stage(mini_q2, "cuda:0") as again:
        assert len(sampled_after(again, text(3), 2)) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [2, 200])
def test_stages_on_one_device_hand_over_the_same_buffer(mini_q2, rows):
    lane, batch = Lane("cuda:0"), [span(text(rows))]
    with (
        open_stage(mini_q2, "cuda:0", layers=range(2), lane=lane) as first,
        open_stage(mini_q2, "cuda:0", layers=range(2, 4), lane=lane) as second,
    ):
        handed = first.step(batch).hidden
        assert second.step(batch, handed).hidden.values.data_ptr() == handed.values.data_ptr()


@pytest.mark.gpu
def test_closing_frees_every_stage(mini_q2):
    release_memory(torch.device("cuda:0"))
    before = torch.cuda.memory_allocated(0)
    with open_split(mini_q2, ["cuda:0"] * 2, [3], cold_experts=20, pinned_bytes=2**23) as stage:
        sampled_after(stage, text(100), 3)
    assert torch.cuda.memory_allocated(0) == before


def test_the_first_lane_runs_ahead_of_the_second(mini_q2, monkeypatch):
    launch, second_chunk_began = LocalStage.launch, threading.Event()

    def watched(self, batch, *inputs):
        if self.has_head:
            assert second_chunk_began.wait(60)
        elif batch[0].start > 0:
            second_chunk_began.set()
        return launch(self, batch, *inputs)

    monkeypatch.setattr(LocalStage, "launch", watched)
    with on_separate_lanes(mini_q2, "cpu", 1) as stage:
        assert len(logits_of(stage, text(4), 1)) == 4


def test_a_failure_in_any_lane_reaches_the_caller(mini_q2):
    with on_separate_lanes(mini_q2, "cpu", 1) as stage, pytest.raises(ValueError, match="no slot"):
        stage.step([span([1], slot=9)]).result()
    assert not [thread for thread in threading.enumerate() if "finback-lane" in thread.name]
