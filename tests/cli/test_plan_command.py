"""`finback plan` on the header of the full-size model."""

import json
import re
import subprocess
import sys

import pytest

from finback.cli.main import main
from finback.hardware.assumed import assume
from support.gguf_files import listing, pack, write_hollow


@pytest.fixture(scope="module")
def flash(tmp_path_factory):
    metadata, tensors = listing("flash")
    return str(write_hollow(tmp_path_factory.mktemp("flash") / "f.gguf", metadata, pack(tensors)))


def test_assumed_hardware_is_planned_without_torch(flash):
    flags = "--json --assume cuda:0=24 --assume hip:1=79 --devices cuda:0,cuda:1 --split 22,21"
    command = [sys.executable, "-X", "importtime", "-m", "finback", "plan", flash, *flags.split()]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert not re.search(r"\| +torch$", done.stderr, re.MULTILINE)
    plan = json.loads(done.stdout)
    assert plan["mode"] == "split"
    assert "--split" in plan["reason"]
    assert [(s["node"], s["device"], s["layers"], s["output"]) for s in plan["stages"]] == [
        ("local", "cuda:0", [0, 21], False),
        ("local", "cuda:1", [22, 42], True),
    ]
    first, second = plan["stages"]
    assert first["cold_experts"] == 22 * 256 - first["hot_experts"] > second["cold_experts"] == 0
    assert first["bytes"] <= first["budget"] < 24 * 2**30


def test_the_table_has_one_bar_for_each_device(flash, capsys):
    assert main(["plan", flash, "--assume", "cuda:0=200", "--devices", "cuda:0,cuda:0"]) == 0
    out = capsys.readouterr().out
    assert re.search(r"cuda:0 +0-21 +5,632 +0 +\[#{11}\.{9}\] .* of 199", out)
    assert re.search(r"cuda:0 +22-42 and output +5,376 +0 +shared", out)
    assert "Estimate, not a measurement" in out


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        (["cuda:0"], "takes NAME=GIB"),
        (["cuda:0=big"], "number of GiB"),
        (["cuda:0=rtx9999"], "The cards are rtx3060, "),
        (["cuda:0=rtx3090:unified"], "memory of its own"),
        (["cuda:0=-1"], "number of GiB"),
        (["cpu=rtx3090"], "cpu takes a number of GiB"),
        (["disk=0"], "disk takes a number of GB/s"),
        (["disk=3.5GB/s"], "disk takes a number of GB/s"),
        (["cuda:0=24", "bus=inf"], "bus takes a number of GB/s"),
        (["cores=1.5"], "cores takes a number of cores"),
        (["disk=1", "disk=2"], "disk twice"),
        (["ssd=3"], "also takes disk"),
        (["tpu=8"], "no device 'tpu'"),
        (["halo/hip:0=1"], "On halo"),
        (["cuda:0=24", "hip:0=120"], "cuda:0 twice"),
        (["hip:0=120:unified", "cpu=4"], "host RAM"),
    ],
)
def test_a_bad_assumption_is_one_message(capsys, entries, cause):
    assert main(["plan", "demo", *(f"--assume={entry}" for entry in entries)]) == 1
    (message,) = capsys.readouterr().err.splitlines()
    assert cause in message


@pytest.mark.parametrize("command", ["plan", "run -p Hi"])
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--draft absent.gguf --no-speculation", "--draft is for speculation"),
        ("--kv-disk-dir cache --no-prefix-cache", "--kv-disk-dir is for the prefix cache"),
        ("--kv-ram 1 --no-prefix-cache", "--kv-ram is for the prefix cache"),
        ("--kv-disk-space-mb 8", "--kv-disk-space-mb needs --kv-disk-dir"),
    ],
)
def test_a_plan_and_a_load_refuse_the_same(tmp_path, monkeypatch, capsys, command, flags, cause):
    monkeypatch.chdir(tmp_path)
    assert main(f"{command} demo {flags}".split()) == 1
    assert capsys.readouterr().err.startswith(f"finback: {cause}")
    assert list(tmp_path.iterdir()) == []


def test_a_plan_takes_the_flags_of_a_load_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = "--kv-disk-dir cache --kv-disk-space-mb 8 --no-speculation --expert-profile hot"
    assert main(["plan", "demo", "--assume", "cpu=8", *flags.split()]) == 0
    assert list(tmp_path.iterdir()) == []


def test_a_worker_is_assumed_by_its_name(capsys):
    flags = ["--assume=cuda:0=24", "--assume=halo/hip:0=120:unified", "--layers=0:1", "--json"]
    assert main(["plan", "demo", *flags]) == 0
    stages = json.loads(capsys.readouterr().out)["stages"]
    found = [(stage["node"], stage["layers"], stage["output"]) for stage in stages]
    assert found == [("local", [0, 1], False), ("halo", [2, 5], True)]


@pytest.fixture
def nothing_pulled(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.chdir(tmp_path)


@pytest.mark.usefixtures("nothing_pulled")
@pytest.mark.parametrize(
    "machine", ["cuda:0=rtx3090 cpu=32 disk=2", "cuda:0=24 far/hip:0=strixhalo"]
)
def test_a_model_is_planned_before_its_download_as_it_is_after(flash, capsys, machine):
    flags = ["--json", *(f"--assume={entry}" for entry in machine.split())]
    assert main(["plan", "Q2", *flags]) == 0
    before = capsys.readouterr()
    assert "finback pull q2" in before.err
    assert main(["plan", flash, *flags]) == 0
    assert capsys.readouterr() == (before.out, "")


@pytest.mark.usefixtures("nothing_pulled")
def test_a_file_wins_over_a_name_and_only_known_models_are_sketched(tmp_path, capsys):
    (tmp_path / "q2").write_bytes(b"not a model")
    for name, cause in [("q2", "Cannot load"), ("dspark", "finback pull"), ("a/b", "finback pull")]:
        assert main(["plan", name, "--assume=cuda:0=24"]) == 1
        assert cause in capsys.readouterr().err


def test_the_json_tells_of_the_disk(flash, capsys):
    assert main(["plan", flash, "--json", "--assume=cuda:0=RTX 3090", "--assume=cpu=32"]) == 0
    plan = json.loads(capsys.readouterr().out)
    (stage,) = plan["stages"]
    assert stage["devices"] == ["cuda:0"]
    assert 0 < stage["disk_experts"] < stage["cold_experts"]
    assert plan["decode_bottleneck"] == "disk"
    assert plan["estimated_prefill_tok_s"] > plan["estimated_decode_tok_s"]
    assert plan["upgrades"][0]["estimated_decode_tok_s"] > plan["estimated_decode_tok_s"]


def test_this_machines_disk_is_timed_unless_it_is_assumed(flash, monkeypatch, capsys):
    machine = assume(["cuda:0=rtx3090", "cpu=32"])
    monkeypatch.setattr("finback.planner.preflight.probe", lambda *_: machine)
    monkeypatch.setattr("finback.planner.preflight._check_stage", lambda *_: [])
    monkeypatch.setattr("finback.hardware.bandwidth.with_bandwidths", lambda found, **_: found)
    monkeypatch.setattr("finback.hardware.disk.read_bandwidth", lambda _: 0.55e9)
    for flags, rate in [([], "0.55"), (["--assume=disk=7"], "7")]:
        assert main(["plan", flash, *flags]) == 0
        out = " ".join(capsys.readouterr().out.split())
        assert "RTX 3090" in out
        assert f"a disk of {rate} GB/s" in out
