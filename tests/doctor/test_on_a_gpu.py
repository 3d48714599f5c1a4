"""Faults planted on a real GPU are caught by the first load and by `finback doctor --kernels`."""

import pytest

import finback
from finback.cli.main import main
from finback.doctor import examine_kernels, offload_check
from finback.doctor.card_record import Card, read_record
from finback.doctor.kernel_check import Coverage
from finback.ops.triton.backend import TritonOps
from finback.ops.triton.launcher import Target
from finback.stage.offload.layer import CachedExperts
from finback.weights.synth import PRESETS
from support.planting import spoil, stale_replays

pytestmark = pytest.mark.gpu
CHUNK = 8  # so that a fallback has few kernels to compile


def answer(path):
    options = {"devices": ["cuda:0"], "ctx": 256, "chunk": CHUNK}
    with finback.load(path, **options) as model:
        return model.placement.stages[0], model.logits(list(range(10, 30)))


def plant_in_the_native_kernels(monkeypatch):
    def native(ops):
        return ops.launch.target == Target.of(ops.launch.device)

    spoil(monkeypatch, TritonOps, "attend", lambda out, *_: out.roll(1, 1), native)


def test_the_first_load_falls_back_from_a_wrong_kernel(mini_q2, monkeypatch, caplog):
    stage, expected = answer(mini_q2)
    assert (stage.kernels, "differs" in caplog.text) == ("native", False), caplog.text

    Card.of("cuda:0").path.unlink()
    plant_in_the_native_kernels(monkeypatch)
    stage, found = answer(mini_q2)
    assert stage.kernels != "native"
    assert "attend differs from its reference" in caplog.text
    assert ((found - expected).norm(dim=1) / expected.norm(dim=1)).median() < 0.05


def test_the_first_load_does_without_stale_graphs(mini_q2, monkeypatch, caplog):
    stage, expected = answer(mini_q2)
    assert stage.graphs != "off", caplog.text

    Card.of("cuda:0").path.unlink()
    stale_replays(monkeypatch, [CHUNK])
    assert answer(mini_q2)[1].equal(expected)
    assert "Running as with --no-graphs" in caplog.text


def test_doctor_reports_each_fault(mini_q2, monkeypatch, capsys):
    monkeypatch.setattr(examine_kernels, "FULL_COVERAGE", Coverage(chunk=CHUNK))
    plant_in_the_native_kernels(monkeypatch)
    stale_replays(monkeypatch, [2])
    monkeypatch.setattr(offload_check, "PRESET", PRESETS["mini"])
    monkeypatch.setattr(offload_check, "STEP_SIZES", (CHUNK, 1, 1))
    spoil(monkeypatch, CachedExperts, "apply", lambda outputs, *_: outputs.flip(2))
    assert main(["doctor", "--kernels", str(mini_q2)]) == 1
    out = capsys.readouterr().out
    assert "with the native kernels: attend differs" in out
    assert "for steps of 2 tokens" in out
    assert f"--cold-experts gpu: a step of {CHUNK} tokens gives other results" in out
    assert read_record(Card.of("cuda:0")).choice.kernels != "native"
