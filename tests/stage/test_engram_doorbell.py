"""Engram's rows from the disk, which kernels ask for and real responders read."""

import os
import shutil
import subprocess
import sys
import threading
from contextlib import ExitStack, closing

import pytest
import torch

from finback.core.errors import EngineError, ModelFileError
from finback.core.pausable import finish
from finback.core.sampling import Sampling
from finback.ops.interface import CAPTURE_PRIORITY
from finback.ops.operands import Interleaving
from finback.ops.reference.backend import ReferenceOps
from finback.ops.triton import doorbell
from finback.ops.triton.backend import TritonOps
from finback.ops.triton.launcher import Launcher, Target
from finback.stage.engram import doorbell_rows
from finback.stage.engram.cache import RowCache
from finback.stage.engram.tables import EngramTables
from finback.stage.lane import Lane
from finback.stage.local import LocalStage
from finback.stage.runner import model_runner
from finback.stage.runner.cuda_graphs import GraphRecorder
from finback.weights.checkpoint import open_checkpoint
from finback.weights.tensors import TensorReader
from support import interpreter
from support.stages import capacity_for, logits_of, place_layers, span
from support.twins import INTERPRETED, TINY

pytestmark = pytest.mark.usefixtures("decode_once")

TOKENS = list(range(30, 42))


class OnlyTheDoorbellInTriton(ReferenceOps, TritonOps):
    """Plain torch for the model, which would take most of the interpreter's time."""

    def __init__(self, config, device):
        ReferenceOps.__init__(self, config, device)
        self.launch = Launcher(Target.of(device), device)


@pytest.fixture
def open_ringing(monkeypatch):
    interpreter.repair(monkeypatch)
    monkeypatch.setattr(
        "finback.ops.triton.kernel_sets.open_ops",
        lambda config, device, _: OnlyTheDoorbellInTriton(config, device),
    )
    monkeypatch.setattr(doorbell_rows, "MAX_TOKENS", 4)

    def open_stage(path, engram_bytes=0):
        checkpoint = open_checkpoint(path)
        placement = place_layers(checkpoint, "cpu", range(5), "triton", engram_bytes=engram_bytes)
        return closing(LocalStage(checkpoint, placement, capacity_for(128)))

    return open_stage


def rings(stage):
    return [int(each._bell.state[doorbell.RINGS.value]) for each in stage._tables._doorbells]


@INTERPRETED
def test_rung_rows_give_the_bits_of_tables_in_ram_even_in_a_prompts_pauses(
    v41_tiny, open_ringing, monkeypatch
):
    monkeypatch.setattr(model_runner, "MAX_GRAPH_TOKENS", 1)  # a larger step may pause

    def behaviour(stage):
        found = [logits_of(stage, TOKENS[:5]), logits_of(stage, TOKENS[5:10], 4, start=5)]
        prompt = [span([7, 8, 9], slot=1, wants_logits=True)]
        paused = stage.launch(prompt, lambda: (None, None), Interleaving())
        for position in (10, 11):
            next(paused)
            found.append(logits_of(stage, [TOKENS[position]], start=position))
        return torch.cat([*found, finish(paused).result()[0].logits])

    with open_ringing(v41_tiny, 2**30) as stage:
        expected = behaviour(stage)
    with open_ringing(v41_tiny) as stage:
        assert torch.equal(behaviour(stage), expected)
        assert rings(stage) == [4, 4]  # all but the long step and the one that paused
        assert stage.failure is None
    assert not [each for each in threading.enumerate() if each.name == "finback-responder"]


@INTERPRETED
def test_the_layers_before_run_while_rows_are_read(v41_tiny, open_ringing, monkeypatch):
    """Each read lasts until the layer before its own has attended."""
    attended, asked, gather = [threading.Event() for _ in range(5)], [], RowCache.gather

    def late(cache, numbers, out):
        layer = int(cache.table.name.split(".")[1])
        asked.append(attended[layer - 1].wait(20) and not attended[layer].is_set())
        gather(cache, numbers, out)

    def attend(*operands, **options):
        next(each for each in attended if not each.is_set()).set()
        return ReferenceOps.attend(*operands, **options)

    with open_ringing(v41_tiny) as stage:
        monkeypatch.setattr(RowCache, "gather", late)
        monkeypatch.setattr(OnlyTheDoorbellInTriton, "attend", attend)
        assert logits_of(stage, [5]).isfinite().all()
    assert asked == [True, True]


@INTERPRETED
def test_a_request_that_was_never_awaited_does_not_answer_the_next(
    v41_tiny, open_ringing, monkeypatch
):
    with open_ringing(v41_tiny) as stage:
        model, gather, started = stage.runner.model, RowCache.gather, threading.Event()
        table, numbers = (
            model.layers[1][0].engram.table,
            torch.tensor([3, 1, 4], device="cpu").int(),
        )
        expected, seen = table.request(model.ops, numbers, pauses=False)(), []

        def slow(cache, numbers, out):
            started.set()
            threading.Event().wait(0.2)
            seen.append(numbers.tolist())
            gather(cache, numbers, out)

        monkeypatch.setattr(RowCache, "gather", slow)
        table.request(model.ops, numbers + 1, pauses=False)
        assert started.wait(20)
        assert torch.equal(table.request(model.ops, numbers, pauses=False)(), expected)
    assert seen == [[4, 2, 5], [3, 1, 4]]


@INTERPRETED
@pytest.mark.parametrize("fault", ["a failed read", "no answer"])
def test_missing_rows_give_no_token_and_fail_every_later_step(
    v41_tiny, open_ringing, tmp_path, monkeypatch, fault
):
    path, answering = shutil.copy(v41_tiny, tmp_path / "copy.gguf"), threading.Event()
    with open_ringing(path) as stage, ExitStack() as afterwards:
        if fault == "a failed read":
            os.truncate(path, open_checkpoint(path).require_tables(range(5))[1].offset)
            error, cause = ModelFileError, "cut short"
        else:
            monkeypatch.setattr(doorbell, "MAX_POLLS", 20)
            monkeypatch.setattr(RowCache, "gather", lambda *_: answering.wait(60))
            afterwards.callback(answering.set)
            error, cause = EngineError, "gave up"
        batch = [span([5, 6, 7], sampling=Sampling())]
        with monkeypatch.context() as unchecked:  # as the next stage or another rank sees it
            unchecked.setattr(EngramTables, "check", lambda _: None)
            [result] = stage.step(batch).result()
            launched = stage.step(batch)
        assert (result.finite, result.tokens) == (False, ())
        assert cause in stage.failure
        for attempt in (launched.result, lambda: stage.step(batch)):
            with pytest.raises(error, match=f"{cause}.*Load the model again"):
                attempt()


@pytest.mark.long
def test_a_cpu_install_can_import_the_stages_without_triton():
    program = "import sys; sys.modules['triton'] = None; import finback.stage.assemble"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.gpu
def test_one_cuda_graph_asks_for_the_rows_and_waits(v41_tiny):
    """All replays are queued before any is read, as steps that run ahead are."""
    checkpoint, lane = open_checkpoint(v41_tiny), Lane("cuda:0")
    table, _ = checkpoint.require_tables(range(5))
    with TensorReader() as files:
        stored = torch.from_numpy(files.read(table).copy()).view(table.shape[0], -1)
    placement = place_layers(checkpoint, "cuda:0", range(2), engram_bytes=0)
    with lane.current(), closing(EngramTables(checkpoint, placement)) as tables:
        ops = TritonOps(TINY, lane.device)
        rows = tables.open(ops)[1]
        source = torch.Generator(lane.device).manual_seed(0)
        requests = torch.randint(
            len(stored), (20, 1500), generator=source, device=lane.device
        ).int()
        numbers = requests[0].clone()
        found = [rows.request(ops, numbers, pauses=False)()]  # which loads the kernels
        lane.drain()
        capturing = torch.cuda.Stream(lane.device, priority=CAPTURE_PRIORITY)
        with (
            torch.cuda.stream(capturing),
            GraphRecorder().capturing() as replay,
        ):
            values = rows.request(ops, numbers, pauses=False)()
        for request in requests[1:-1]:
            numbers.copy_(request)
            replay()
            found.append(values.clone())
        found.append(rows.request(ops, requests[-1], pauses=True)())
        expected = ops._decoder.decode(table.format, stored.to(lane.device)[requests.flatten()])
        assert torch.equal(torch.cat(found), expected)
        tables.check()
