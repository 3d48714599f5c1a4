"""The commands that come before a model is loaded: `synth` and `doctor`."""

from finback.cli.main import main
from finback.doctor import examine
from finback.doctor.install import Drivers
from finback.hardware.devices import Hardware
from finback.weights.checkpoint import open_checkpoint


def test_synth_obeys_its_mix_and_seed(tmp_path, mini_q4):
    path = tmp_path / "model.gguf"
    assert main(["synth", "mini", str(path), "--mix", "q4"]) == 0
    assert path.read_bytes() == mini_q4.read_bytes()
    assert main(["synth", "mini", str(path), "--mix", "q4", "--seed", "1"]) == 0
    assert path.read_bytes() != mini_q4.read_bytes()
    assert open_checkpoint(path).config == open_checkpoint(mini_q4).config


def test_synth_reports_a_bad_preset_in_one_message(tmp_path, capsys):
    assert main(["synth", "huge", str(tmp_path / "model.gguf")]) == 1
    assert "no preset 'huge'" in capsys.readouterr().err


def test_doctor_fails_only_when_there_is_something_to_fix(monkeypatch, capsys):
    monkeypatch.setattr(examine, "probe", lambda: Hardware(host_free=1 << 30))
    monkeypatch.setattr(examine, "probe_drivers", Drivers)
    assert main(["doctor"]) == 0
    assert "No GPU was found" in capsys.readouterr().out

    monkeypatch.setattr(examine, "probe_drivers", lambda: Drivers(vendors=("NVIDIA",)))
    assert main(["doctor"]) == 1
    assert "fix  Install NVIDIA's driver" in capsys.readouterr().out
