"""The checks as a user meets them, on the machine that runs the tests."""

import os

import pytest
import torch

from finback.core.errors import DeviceError
from finback.doctor.examine import examine
from finback.hardware.devices import Gpu, Hardware
from finback.planner.options import Options
from finback.planner.preflight import place, usable
from finback.weights.checkpoint import open_checkpoint


@pytest.fixture
def mini(mini_q2):
    return open_checkpoint(mini_q2)


@pytest.fixture
def unusable_gpu(tmp_path, monkeypatch):
    """A driver that answers for a GPU which torch does not see."""
    if torch.cuda.is_available():
        pytest.skip("needs a machine on which torch sees no GPU")
    program = tmp_path / "nvidia-smi"
    program.write_text("#!/bin/sh\necho 550.54.15\necho 550.54.15\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.usefixtures("unusable_gpu")
class TestWithAGpuThatTorchCannotUse:
    def test_falling_back_to_the_cpu_warns_with_the_fix(self, mini, caplog):
        assert place(mini, Options()).placement.stages[0].device == "cpu"
        assert "Running on the CPU" in caplog.text
        assert "whl/cu126" in caplog.text

    def test_naming_the_gpu_is_refused_with_the_fix(self, mini):
        with pytest.raises(DeviceError, match="whl/cu126"):
            place(mini, Options(devices=["cuda:0"]))

    def test_naming_the_cpu_is_quiet(self, mini, caplog):
        assert place(mini, Options(devices=["cpu"])).placement.stages[0].device == "cpu"
        assert not caplog.records

    def test_the_doctor_reports_it(self):
        assert any("whl/cu126" in finding.fix for finding in examine() if finding.fix)


def test_triton_runs_on_the_cpu_only_in_its_interpreter(mini, monkeypatch):
    pytest.importorskip("triton.language")  # before the variable changes under it
    options = Options(devices=["cpu"], backend="triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert place(mini, options).placement.stages[0].backend == "triton"
    monkeypatch.delenv("TRITON_INTERPRET")
    with pytest.raises(DeviceError, match="TRITON_INTERPRET=1"):
        place(mini, options)


def test_an_untried_triton_is_warned_of_once_and_not_refused(mini, monkeypatch, caplog):
    pytest.importorskip("triton.language")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    for version, warnings in [("3.6.1+git1a2b", 0), ("3.9.0", 0), ("3.10.0", 1)]:
        monkeypatch.setattr("triton.__version__", version)
        place(mini, Options(devices=["cpu", "cpu"], backend="triton"))
        assert caplog.text.count("torch==2.11.*") == warnings


@pytest.mark.gpu
def test_a_working_gpu_is_chosen_and_passes_the_doctor(mini):
    stage = place(mini, Options()).placement.stages[0]
    assert (stage.device[:5], stage.backend) == ("cuda:", "triton")
    findings = list(examine())
    assert [finding for finding in findings if finding.fix] == []
    assert "ran a Triton kernel" in findings[-1].summary


@pytest.mark.gpu
def test_a_missing_compiler_is_refused_before_loading(mini, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(DeviceError, match="C compiler"):
        place(mini, Options())


def test_a_card_too_old_for_the_kernels_is_left_out_unless_named(caplog):
    new, old = (
        Gpu(device=f"cuda:{index}", name="card", architecture=architecture, free=2**34, total=2**34)
        for index, architecture in enumerate(["sm_86", "sm_75"])
    )
    hardware = Hardware(gpus=(new, old), host_free=2**36)
    assert usable(hardware, Options()).gpus == (new,)
    assert "cuda:1 (card) is sm_75" in caplog.text
    assert usable(hardware, Options(devices=["cuda:0", "cuda:1"])) == hardware
