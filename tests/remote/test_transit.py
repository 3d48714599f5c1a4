"""What a node really holds of the chunks between nodes, by its allocator's count, and its plan."""

import ctypes
import gc
import platform
import threading
from collections import deque
from contextlib import closing
from dataclasses import replace

import pytest
import torch

from finback.core.pausable import finish
from finback.core.placement import LayerRange
from finback.core.progress import no_progress
from finback.model.forward import HiddenStates
from finback.planner.options import Options
from finback.remote.messages import Assignment, StepReply
from finback.remote.node import ThisNode
from finback.remote.peer import Peer
from finback.remote.session import Session
from finback.remote.steps import StepCodec, shapes_between_nodes
from finback.stage.lane import Lane
from finback.stage.local import LocalStage
from finback.stage.pipeline.boundary import Boundary
from finback.stage.pipeline.footprint import MAX_TRANSFERS, pinned_bytes
from finback.stage.pipeline.pipeline import Pipeline
from finback.weights.checkpoint import open_checkpoint
from support.cluster import in_background, linked
from support.offload import write_tiny
from support.stages import capacity_for, span
from support.waiting import PATIENCE, eventually

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="asks glibc's malloc")

CHUNK, TOKEN_SHAPE = 512, (4, 128)
CHUNK_BYTES = CHUNK * 4 * 128 * 4
SLACK = 3 * CHUNK_BYTES // 4  # for the steps' other objects, but not for one more chunk


class MallocInfo(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


def allocated():
    """The bytes in use, in malloc's heaps and in mappings of their own."""
    read = ctypes.CDLL(None).mallinfo2
    read.restype = MallocInfo
    counts = read().counts
    return counts[4] + counts[7]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("models") / "tiny.gguf", layers=2, experts=2)


def record(monkeypatch, owner, method, when, gate=None):
    """Returns a list with an item for each call that `when` accepts. Those wait for `gate`."""
    original, calls = getattr(owner, method), []

    def recorded(*arguments):
        if when(*arguments):
            calls.append(None)
            assert gate is None or gate.wait(PATIENCE)
        return original(*arguments)

    monkeypatch.setattr(owner, method, recorded)
    return calls


@pytest.mark.long
def test_a_coordinator_whose_head_is_stuck_holds_what_it_planned(nodes, tiny, monkeypatch):
    nodes.worker(tiny, "1:1")
    options = {"ctx": 6 * CHUNK, "chunk": CHUNK, "max_streams": 1, "prefix_cache": False}
    with nodes.load(tiny, "0:0", **options) as model:
        prompt, steps = [7] * 5 * CHUNK, model.placement.capacity.prompt_steps
        planned = model.placement.stages[0].transit_bytes
        expected = list(model.submit(prompt, max_tokens=1, temperature=0))
        model._engine._scheduler.devices += 1  # as when a larger worker has taken the layers
        gate = threading.Event()
        record(monkeypatch, LocalStage, "launch", lambda stage, *_: stage.has_head, gate)
        replies = record(monkeypatch, Peer, "_take", lambda _, m, __: isinstance(m, StepReply))
        gc.collect()
        before = allocated()
        generation = model.submit(prompt, max_tokens=1, temperature=0)
        try:
            eventually(lambda: len(replies) >= steps and allocated() - before <= planned + SLACK)
            assert allocated() - before > 0.8 * planned
            assert len(model._engine._loop._prompts) == steps == 3
        finally:
            gate.set()
        assert list(generation) == expected


@pytest.mark.parametrize("bits", [pytest.param(32, marks=pytest.mark.long), 16])
def test_a_worker_whose_link_is_stuck_holds_what_it_planned(tiny, bits, monkeypatch):
    node, steps = ThisNode(open_checkpoint(tiny), Options(devices=["cpu"])), 5
    layers, config = LayerRange(1, 2, False), node.checkpoint.config
    capacity = replace(capacity_for(steps * CHUNK, slots=1, chunk=CHUNK), prompt_steps=steps)
    sizes = Assignment(layer_range=layers, capacity=capacity, roundings=True, activation_bits=bits)
    hidden = HiddenStates(torch.ones(CHUNK, *TOKEN_SHAPE, device="cpu"))

    def adopt(placement, stages):
        return placement, Pipeline(stages, shapes=shapes_between_nodes(capacity), host_ends=True)

    def send_prompt():
        spans = [span([7] * CHUNK, step * CHUNK, slots=1) for step in range(steps)]
        launches = [peer.launch([each], lambda: (hidden, None), background=True) for each in spans]
        return [finish(launch).wait for launch in launches]

    placement, pipeline = node.load(layers, capacity, True, no_progress, adopt)
    planned, gate = placement.stages[0].transit_bytes, threading.Event()
    with closing(pipeline), linked() as (near, far), closing(Session(far)) as session:
        peer = Peer("worker", None, layers, near)
        peer.listen(lambda _: None)
        peer.assign(config, sizes)
        in_background(session.run, pipeline, placement, StepCodec(config, sizes), None)
        eventually(lambda: peer.ready)
        for wait in send_prompt():
            wait()
        record(monkeypatch, far, "send", lambda message, *_: isinstance(message, StepReply), gate)
        queued = record(monkeypatch, session, "_await_answer", lambda *_: True)
        outputs = record(monkeypatch, Boundary, "send", lambda *_: True)
        gc.collect()
        before = allocated()
        waits = send_prompt()
        try:
            eventually(lambda: len(queued) == steps and len(outputs) >= MAX_TRANSFERS)
            eventually(lambda: allocated() - before <= planned)
            assert allocated() - before > (steps - 1.5) * CHUNK_BYTES
            assert len(outputs) == MAX_TRANSFERS  # which on a GPU would be pinned
            assert not pipeline._lanes[0]._queue._background[-1].ready
        finally:
            gate.set()
        for wait in waits:
            wait()


@pytest.mark.gpu
def test_transfers_of_every_size_leave_no_more_pinned_than_is_planned():
    boundary, largest = Boundary(Lane("cuda:0"), Lane("cpu")), 40 * 2**20
    values = torch.zeros(largest // 4, device="cuda:0")
    before = torch.cuda.host_memory_stats()["allocated_bytes.current"]
    waiting = deque(maxlen=MAX_TRANSFERS - 1)
    for size in range(2**20, largest + 1, 2**20):
        for _ in range(2 * MAX_TRANSFERS):
            waiting.append(boundary.receive(boundary.send(values[: size // 4])))
            torch.cuda.synchronize()  # a freed block is reused only once its event has passed
    after = torch.cuda.host_memory_stats()["allocated_bytes.current"]
    assert after - before <= pinned_bytes(largest)
