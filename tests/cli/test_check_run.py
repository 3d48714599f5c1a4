"""`finback check --run` on the demo model, whole and with faults planted, and on a random one."""

import itertools
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import finback
from finback.chat.prompt import encode_chat
from finback.chat.tokenizer import Tokenizer
from finback.cli.main import main
from finback.core.progress import no_progress
from finback.evaluation.agreement import Logits
from finback.evaluation.expert_order import ExpertOrder
from finback.evaluation.questions import Question, exam_for
from finback.evaluation.reference import run_reference
from finback.evaluation.trial import PROBE_TOKENS
from finback.model.kv_cache import KVCache
from finback.ops.cpu.backend import CpuOps
from finback.stage.local import LocalStage
from finback.weights.checkpoint import DEMO_PATH, open_checkpoint
from support.vocabularies import real_vocabulary


@pytest.fixture
def run(capsys):
    """Returns the status, the report, and each check's line by its name."""

    def run(model, *flags):
        argv = ["check", str(model), "--run", "--devices", "cpu", "--ctx", "2048", *flags]
        status = main(argv)
        report = capsys.readouterr().out.partition("pasted into a bug:")[2]
        lines = re.finditer(r"^(?:ok|FAULT|skipped) +([^:]+):.*", report, re.MULTILINE)
        return status, report, {line[1]: line[0] for line in lines}

    return run


def having(status, checks):
    return {name for name, line in checks.items() if line.startswith(status)}


def with_experts_swapped(folder, first, second):
    demo, stored = open_checkpoint("demo"), DEMO_PATH.read_bytes()
    changed = bytearray(stored)
    for pair in zip(demo.routed_experts(first), demo.routed_experts(second), strict=True):
        for to, source in (pair, pair[::-1]):
            changed[to.offset : to.offset + to.nbytes] = stored[source.offset :][: source.nbytes]
    path = folder / f"swapped-{first}-{second}.gguf"
    path.write_bytes(changed)
    return path


def test_the_demo_passes_every_check_with_one_layer_of_the_reference_at_a_time(run, monkeypatch):
    held, most = {}, []
    load, close = LocalStage.__init__, LocalStage.close

    def loading(stage, checkpoint, placement, *args, **options):
        held[stage] = len(placement.layers)
        most.append((placement.backend, sum(held.values())))
        load(stage, checkpoint, placement, *args, **options)

    monkeypatch.setattr(LocalStage, "__init__", loading)
    monkeypatch.setattr(LocalStage, "close", lambda stage: (held.pop(stage, None), close(stage)))
    status, report, checks = run("demo")
    assert status == 0
    assert having("ok", checks) == {
        *("experts", "facts", "sums", "thinking", "tools", "recall"),
        *("cache", "chunks", "kernels", "f16"),
    }
    assert report.endswith("verdict   PASSED.\n")
    assert str(DEMO_PATH.parent) not in report
    assert most == [("cpu", 6), *[("reference", 1)] * 6, ("reference", 0)]


@pytest.mark.long
def test_a_random_model_fails_the_questions_though_it_is_computed_rightly(run, mini_q2):
    status, report, checks = run(mini_q2)
    assert status == 1
    assert having("FAULT", checks) == {"facts", "recall"}
    assert having("ok", checks) == {"cache", "chunks", "kernels", "f16"}
    assert "1,664 tokens back, which is all that --ctx allows" in checks["recall"]
    assert "FAILED. The file may be damaged" in report


@pytest.mark.long
def test_swapped_experts_are_caught_though_every_answer_is_right(run, tmp_path):
    status, _, checks = run(with_experts_swapped(tmp_path, 0, 1), "--no-prefix-cache")
    assert (status, having("FAULT", checks), having("skipped", checks)) == (
        1,
        {"experts"},
        {"cache"},
    )
    assert "layers 0 and 1" in checks["experts"]


def test_any_two_layers_of_the_demo_are_named_when_swapped(tmp_path):
    for pair in itertools.combinations(range(6), 2):
        checkpoint = open_checkpoint(with_experts_swapped(tmp_path, *pair))
        assert ExpertOrder.of(checkpoint) == ExpertOrder(6, in_place=4, swapped=[pair])


@pytest.mark.long
def test_swapped_experts_that_spoil_the_answers_fail_the_questions_too(run, tmp_path):
    assert {"experts", "facts"} <= having("FAULT", run(with_experts_swapped(tmp_path, 0, 5))[2])


@pytest.mark.parametrize(
    ("spoiled", "faults"),
    [
        (range(23, 24), {"chunks", "kernels"}),
        pytest.param(range(2, 10**6), {"kernels"}, marks=pytest.mark.long),
    ],
)
def test_a_wrong_kernel_is_blamed_on_finback(run, monkeypatch, spoiled, faults):
    attend = CpuOps.attend

    def wrong(ops, queries, *args, **options):
        return attend(ops, queries, *args, **options) * (-1 if len(queries) in spoiled else 1)

    monkeypatch.setattr(CpuOps, "attend", wrong)
    status, report, checks = run("demo")
    assert (status, having("FAULT", checks) & {"chunks", "kernels"}) == (1, faults)
    assert "finback computes this model wrongly" in report


@pytest.mark.long
def test_a_snapshot_that_is_restored_wrongly_is_caught(run, monkeypatch):
    write = KVCache.write_snapshot

    def negated(cache, slot, position, piece):
        piece = piece.clone()
        piece[1::2] ^= 0x80  # each f16's sign
        write(cache, slot, position, piece)

    monkeypatch.setattr(KVCache, "write_snapshot", negated)
    _, report, checks = run("demo")
    assert "cache" in having("FAULT", checks), report


@pytest.mark.long
def test_an_activation_beyond_f16_is_measured_and_located(run, tmp_path):
    gain = open_checkpoint("demo").tensors["blk.3.attn_q_a_norm.weight"]
    changed = bytearray(DEMO_PATH.read_bytes())
    np.frombuffer(changed, np.float32, gain.shape[0], gain.offset)[:] *= 1e5
    (tmp_path / "loud.gguf").write_bytes(changed)
    line = run(tmp_path / "loud.gguf")[2]["f16"]
    assert float(re.search(r"([0-9.]+)% of the limit", line)[1]) > 100
    assert line.startswith("ok")  # since the CPU's kernels take f32
    assert line.endswith("in layer 3")


@pytest.mark.long
@pytest.mark.parametrize(
    "flags",
    [
        ("--devices", "cpu,cpu", "--chunk", "16", "--max-streams", "1", "--no-speculation"),
        ("--layers", "0:2", "--spawn-worker", str(Path(sys.executable).with_name("finback"))),
    ],
)
def test_every_check_runs_in_a_split_and_with_a_worker(run, flags):
    status, report, _ = run("demo", *flags)
    assert (status, report.count("\nstage ")) == (0, 2)
    assert report.endswith("PASSED.\n")


@pytest.mark.long
def test_every_check_runs_in_a_tensor_split(run):
    status, report, _ = run("demo", "--devices", "cpu,cpu", "--tensor-parallel", "2")
    assert (status, "on cpu+cpu," in report, report.endswith("PASSED.\n")) == (0, True, True)


@pytest.mark.long
def test_v41s_reference_a_layer_at_a_time_is_its_whole_reference(v41_tiny):
    tokens = list(range(8, 208))
    with finback.load(v41_tiny, devices=["cpu"], backend="reference", ctx=256) as model:
        whole = Logits.of(model.logits(tokens))
    checkpoint = open_checkpoint(v41_tiny)
    by_layer, peak = run_reference(checkpoint, model.placement, tokens, no_progress)
    assert by_layer.centred.equal(whole.centred)
    assert 0 < peak.value < 1000
    assert not ExpertOrder.of(checkpoint).swapped


def test_the_real_exam_renders_with_the_real_vocabulary():
    tokenizer = Tokenizer(real_vocabulary())
    exam = exam_for(tokenizer.vocabulary)
    for question in exam.questions:
        assert not question.is_answered_by(question.prompt)
        assert len(encode_chat(tokenizer, question.messages, tools=question.tools).tokens) < 1024
    buried = exam.buried.question(tokenizer, exam.buried.distance)
    assert buried.prompt.count(buried.answer) == 1
    length = len(encode_chat(tokenizer, buried.messages, thinking=False).tokens)
    assert 30_000 < 235 * 128 < length < 235 * 128 + 20
    assert len(encode_chat(tokenizer, exam.transcript()).tokens) >= PROBE_TOKENS


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [("42", "17 + 25 = **42**.", "142"), ("def", "`def`", "define"), ("Москва", "москва.", "Киев")],
)
def test_an_answer_counts_in_any_dress_but_not_inside_another(answer, right, wrong):
    question = Question("topic", "prompt", answer)
    assert (question.is_answered_by(right), question.is_answered_by(wrong)) == (True, False)
