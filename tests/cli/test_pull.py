"""`finback pull` against a stand-in for the hub, and pulled names as MODEL."""

import errno
import json
import os
import random
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from finback.cli.main import main
from finback.core.errors import ModelFileError
from finback.weights.checkpoint import DEMO_PATH, open_checkpoint
from finback.weights.hub.cache import locate
from finback.weights.hub.catalog import DRAFTERS, MODELS
from finback.weights.hub.sketch import sketch
from finback.weights.hub.v41_listings import V41_FILES
from support.hub import checksum, stand_in_hub
from support.layouts import as_converted, random_model, write_gguf, write_official
from support.waiting import eventually

huggingface_hub = pytest.importorskip("huggingface_hub")
constants = pytest.importorskip("huggingface_hub.constants")

SIZE = 100_000
Q2 = MODELS["q2"].source
PARTS = [f"Q4/m-Q4-0000{n}-of-00003.gguf" for n in (1, 2, 3)]
SHARDS = [f"model-0000{n}-of-00002.safetensors" for n in (1, 2)]


def noise(name, size=SIZE):
    return random.Random(name).randbytes(size)


def repository(*names):
    return {name: noise(name) for name in names}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The hub's client reads its settings at import, so they are replaced in place."""
    with stand_in_hub() as hub:
        hub.cache = tmp_path / "caché of hub"
        hub.repos["a/one"] = repository("m.gguf", "README.md")
        hub.repos["a/many"] = repository("m-Q2.gguf", "old/m-Q2.gguf", "m-Q8.GGUF", *PARTS)
        settings = {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(hub.cache),
            "HF_TOKEN_PATH": str(tmp_path / "token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.delenv("HF_TOKEN", raising=False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("finback.weights.hub.transfer.RETRY_PAUSES_S", (0, 0))
        monkeypatch.chdir(tmp_path)
        yield hub


@pytest.fixture
def pull(hub, capsys):
    def run(name):
        assert main(["pull", name]) == 0
        return Path(capsys.readouterr().out.removesuffix("\n"))

    return run


@pytest.fixture
def refusal(hub, capsys):
    def run(*argv):
        assert main(argv) == 1
        return capsys.readouterr().err

    return run


def files_in(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_a_short_name_is_pulled_once_and_then_opens_without_the_hub(hub, pull, refusal, tmp_path):
    hub.repos[Q2.repo] = {Q2.pattern: DEMO_PATH.read_bytes(), "other.gguf": b"x"}
    assert "finback pull q2" in refusal("check", "q2")
    assert hub.requests == 0
    path = pull("q2")
    assert pull("Q2") == path
    assert len(hub.transfers) == 1
    assert huggingface_hub.try_to_load_from_cache(Q2.repo, Q2.pattern) == str(path)
    assert not huggingface_hub.scan_cache_dir(hub.cache).warnings

    hub.requests = 0
    (tmp_path / "my model.gguf").symlink_to(path)
    for name in ("q2", f"{Q2.repo}:iq2xxs", Q2.repo, "my model.gguf", path.resolve()):
        assert open_checkpoint(name).config == open_checkpoint("demo").config
    assert open_checkpoint("q2").name == Q2.pattern.removesuffix(".gguf")
    assert "finback pull q2-preview" in refusal("check", "q2-preview")
    assert hub.requests == 0
    (tmp_path / "q2").touch()
    assert locate("q2") == tmp_path / "q2"


def test_a_mistyped_path_is_not_taken_for_a_repository(refusal, tmp_path):
    (tmp_path / "models").mkdir()
    for name in ("models/flash", "modles/flash.gguf", "./q2"):
        assert f"Cannot load {tmp_path / name}" in refusal("plan", name)


def test_a_new_commit_reuses_the_blob_and_hides_no_older_file(hub, pull):
    first = pull("a/many:Q8")
    hub.repos["a/many"]["new.gguf"] = noise("new")
    pull("a/many:new")
    assert locate("a/many:Q8") == first
    second = pull("a/many:Q8")
    assert (second != first, second.resolve()) == (True, first.resolve())
    assert len(hub.transfers) == 2
    hub.repos["a/many"]["m-Q8.GGUF"] = b"fixed"
    pull("a/many:Q8")
    assert locate("a/many:Q8").read_bytes() == b"fixed"
    with pytest.raises(ModelFileError, match=r"(?s)Several models.*m-Q8.GGUF.*new.gguf"):
        locate("a/many")


@pytest.mark.parametrize("pattern", ["q4", "Q4/*", "m-Q4-00002-of-00003.gguf"])
def test_any_part_brings_all_parts(pull, pattern):
    path = pull(f"a/many:{pattern}")
    assert files_in(path.parents[1]) == repository(*PARTS)
    assert locate(f"a/many:{pattern}") == path == path.parents[1] / PARTS[0]
    (path.parents[1] / PARTS[2]).unlink()
    with pytest.raises(ModelFileError, match="not been downloaded in full"):
        locate(f"a/many:{pattern}")


def test_a_safetensors_folder_comes_with_its_config_and_tokenizer(hub, pull):
    wanted = repository(*SHARDS, "config.json", "tokenizer.json", "model.safetensors.index.json")
    hub.repos["a/tensors"] = wanted | repository("inference/config.json", "inference/model.py")
    folder = pull("a/tensors")
    assert files_in(folder) == wanted
    assert locate("a/tensors") == folder


def test_pulled_parts_and_safetensors_pass_the_check(hub, pull, tmp_path, capsys):
    model, published = random_model(), tmp_path / "published"
    write_official(published, model)
    write_gguf(published / "m.gguf", model, as_converted, split_max_tensors=60)
    hub.repos["a/both"] = files_in(published)
    (tmp_path / "link.gguf").symlink_to(pull("a/both:gguf"))
    pull("a/both:safetensors")
    for name, files in [("a/both:gguf", 2), ("link.gguf", 2), ("a/both:safetensors", 6)]:
        assert main(["check", name]) == 0
        assert f"from {files} files" in capsys.readouterr().out


def test_an_exact_name_wins_over_those_that_contain_it(pull):
    assert pull("a/many:m-q2.gguf").read_bytes() == noise("m-Q2.gguf")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("q3", ["no model called 'q3'", "q2-q4"]),
        ("a/none", ["no repository a/none"]),
        ("a/many", ["4 models match", PARTS[0]]),
        ("a/many:q2", ["2 models match", "old/m-Q2.gguf"]),
        ("a/many:q5", ["nothing matches q5", "m-Q8.GGUF"]),
        ("a/text", ["has no GGUF file"]),
        ("a/holed", ["lacks some parts"]),
        ("a/b..c", ["Cannot pull a/b..c"]),
    ],
)
def test_a_name_that_is_not_one_model_is_refused(hub, refusal, name, expected):
    hub.repos |= {"a/text": repository("README.md"), "a/holed": repository(*PARTS[:2])}
    message = refusal("pull", name)
    assert all(part in message for part in expected), message
    assert not hub.cache.exists()


def test_a_gated_repository_takes_the_token_and_its_content_network_does_not(
    hub, pull, refusal, monkeypatch
):
    hub.gated.add("a/one")
    assert "a/one is gated" in refusal("pull", "a/one")
    monkeypatch.setenv("HF_TOKEN", "sesame")
    assert pull("a/one").read_bytes() == noise("m.gguf")
    assert not hub.leaked_token


def test_a_renamed_xet_repository_is_fetched_once_by_plain_http(hub, pull, monkeypatch):
    """The token must survive the hub's own redirect, and not the next."""
    hub.xet, hub.gated, hub.moved = {"a/one"}, {"a/one"}, {"a/old": "a/one"}
    hub.mishaps = [("cut", 1000)]
    monkeypatch.setenv("HF_TOKEN", "sesame")
    assert pull("a/old").read_bytes() == pull("a/old").read_bytes() == noise("m.gguf")
    assert hub.transfers == [(0, SIZE - 1), (1000, SIZE - 1)]
    assert not hub.leaked_token


def test_offline_only_what_is_cached_can_be_pulled(hub, pull, refusal, monkeypatch):
    path = pull("a/one")
    with socket.socket() as deaf:  # bound, and not listening
        deaf.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        assert pull("a/one") == path
        assert f"{address} cannot be reached" in refusal("pull", "a/many:q8")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert pull("a/one") == path
        assert "HF_HUB_OFFLINE is set" in refusal("pull", "a/many:q8")


def test_a_transfer_goes_on_from_where_it_was_cut(hub, pull, monkeypatch):
    monkeypatch.setattr("finback.weights.hub.transfer.REQUEST_BYTES", 60_000)
    hub.mishaps = [("cut", 1000), "408", ("cut", 500), ("cut", 0)]
    assert pull("a/one").read_bytes() == noise("m.gguf")
    assert [first for first, _ in hub.transfers] == [0, 1000, 1000, 1500, 1500, 61_500]


def test_a_rate_limit_is_waited_out(hub, pull, monkeypatch):
    pauses = []
    monkeypatch.setattr("finback.weights.hub.transfer.time", SimpleNamespace(sleep=pauses.append))
    hub.mishaps = [("limit", 280), ("limit", 10**9)]
    assert pull("a/one").read_bytes() == noise("m.gguf")
    assert pauses == [281, 600]


def test_a_mirror_that_ignores_ranges_starts_over(hub, pull):
    hub.mishaps = [("cut", 1000), "whole"]
    assert pull("a/one").read_bytes() == noise("m.gguf")


def test_room_is_needed_only_for_what_is_missing(hub, pull, refusal, monkeypatch):
    def leave(free, usage=shutil.disk_usage):
        monkeypatch.setattr(shutil, "disk_usage", lambda path: usage(path)._replace(free=free))

    leave(3 * SIZE - 1)
    assert "it needs 0.3 MiB more" in refusal("pull", "a/many:q4")
    assert not hub.transfers
    leave(3 * SIZE)
    hub.mishaps = [None, ("cut", 40_000), "503", "503"]
    assert "stopped at byte 40,000 (the hub answered 503)" in refusal("pull", "a/many:q4")
    hub.transfers.clear()
    leave(2 * SIZE - 40_000)
    assert files_in(pull("a/many:q4").parents[1]) == repository(*PARTS)
    assert hub.transfers == [(40_000, SIZE - 1), (0, SIZE - 1)]


def test_damaged_bytes_never_become_a_model(hub, pull, refusal):
    hub.mishaps = ["flip"]
    assert "m.gguf does not match its checksum" in refusal("pull", "a/one")
    assert not files_in(hub.cache)
    blob = pull("a/one").resolve()
    os.truncate(blob, SIZE - 1)
    assert f"Delete {blob}" in refusal("pull", "a/one")
    blob.unlink()
    assert pull("a/one").read_bytes() == noise("m.gguf")


def test_a_disk_without_links_or_locks_holds_one_copy(hub, pull, monkeypatch):
    def no_locks(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(constants, "HF_HUB_DISABLE_SYMLINKS", True)
    monkeypatch.setattr("fcntl.flock", no_locks)
    path = pull("a/many:q4")
    assert pull("a/many:q4") == locate("a/many:q4") == path
    assert files_in(path.parents[1]) == repository(*PARTS)
    assert sum(map(len, files_in(hub.cache).values())) < 4 * SIZE
    assert len(hub.transfers) == len(PARTS)


def test_a_cache_that_cannot_be_written_is_named(hub, refusal):
    hub.cache.touch()
    assert f"writing to {hub.cache}" in refusal("pull", "a/one")


def test_ctrl_c_keeps_what_has_arrived_for_the_next_process(hub, pull, refusal, tmp_path):
    hub.mishaps = [("stall", 70_000)]
    partial = hub.cache / f"models--a--one/blobs/{checksum('m.gguf', noise('m.gguf'))}.incomplete"
    settings = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(hub.cache), "HF_HOME": str(tmp_path)}
    with subprocess.Popen(
        [sys.executable, "-m", "finback", "pull", "a/one"],
        env=os.environ | settings | {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1"},
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            assert hub.stalled.wait(60)
            eventually(lambda: partial.stat().st_size == 70_000)
            assert "another process is downloading m.gguf" in refusal("pull", "a/one")
            process.send_signal(signal.SIGINT)
            assert "the same command resumes" in process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode == 130
    assert pull("a/one").read_bytes() == noise("m.gguf")
    assert hub.transfers == [(0, SIZE - 1), (70_000, SIZE - 1)]
    assert not partial.exists()


@pytest.mark.parametrize("folder", ["", "IQ1_M/"])
def test_a_file_of_tables_that_quants_share_comes_as_the_last_part(hub, pull, folder):
    source, table = MODELS["v41-gsq-iq1-m"].source, "DeepSeek-V4.1-Flash-Engram-IQ4_NL.gguf"
    ones, twos = (
        [f"{folder}Flash-GSQ-RCO-{quant}-0000{n}-of-00003.gguf" for n in (1, 2)]
        for quant in ("IQ1_M", "IQ2_XS")
    )
    hub.repos[source.repo] = repository(*ones, *twos, table)
    first = pull("v41-gsq-iq1-m")
    snapshot = first.parents[folder.count("/")]
    assert {str(p.relative_to(snapshot)) for p in snapshot.rglob("*.gguf")} == {*ones, table}
    assert locate("v41-gsq-iq1-m") == first
    (snapshot / table).unlink()
    with pytest.raises(ModelFileError, match="not been downloaded in full"):
        locate("v41-gsq-iq1-m")


@pytest.mark.parametrize("name", V41_FILES)
def test_a_sketch_of_v41_has_the_published_size_to_within_a_stack_of_experts(name):
    others = 8.9e9 if name == "v41-official" else 0  # the drafter and the vision tower
    size = sum(tensor.nbytes for tensor in sketch(name).require_declared())
    assert MODELS[name].nbytes - others == pytest.approx(size, abs=6e8)


def test_the_list_plans_every_choice_without_the_hub(hub, pull, capsys):
    hub.repos[Q2.repo] = repository(Q2.pattern)
    pull("q2")
    hub.requests = 0
    assert main(["pull", "--assume", "cuda:0=120", "--assume", "cpu=128"]) == 0
    lines = {line.split()[0]: line for line in capsys.readouterr().out.splitlines()[1:]}
    assert list(lines) == [*MODELS, *DRAFTERS]
    assert "80.8 GiB  yes     monolithic on cuda:0 " in lines["q2"]
    assert "153.3 GiB          hybrid on cuda:0, 7" in lines["q4"]
    assert "on disk" not in lines["q4"]  # the GPU and the RAM hold it between them
    assert hub.requests == 0


@pytest.mark.usefixtures("hub", "pull")
def test_the_list_has_the_speeds_that_plan_estimates(capsys):
    machine = ["--assume=cuda:0=rtx3090", "--assume=cpu=64", "--assume=disk=2"]
    assert main(["pull", *machine]) == 0
    out, err = capsys.readouterr()
    decode, prefill = re.search(r"^q2 .*% on disk +(\S+) +(\S+)", out, re.MULTILINE).groups()
    assert "estimates" in err
    assert main(["plan", "q2", *machine]) == 0
    said = " ".join(capsys.readouterr().out.split())
    assert f"decodes about {decode} tokens/s and prefills about {prefill}," in said


def test_short_names_choose_the_published_files(listings):
    for name, listing in [("q2-preview", "q2"), ("mtp", "mtp"), ("dspark", "dspark")]:
        published = json.loads((listings / f"gguf-antirez-{listing}.json").read_bytes())
        each = {**MODELS, **DRAFTERS}[name]
        assert (each.source.pattern, each.nbytes) == (published["file"], published["file_size"])


def test_a_sketch_has_the_published_size(listings):
    def size(name):
        return sum(-(-tensor.nbytes // 32) * 32 for tensor in sketch(name).tensors.values())

    for name in MODELS.keys() - {"official", *V41_FILES}:
        assert 0 < MODELS[name].nbytes - size(name) < 8e6, name  # the header, with the vocabulary
    mixes = json.loads((listings / "gguf-type-mixes.json").read_bytes())
    assert size("q2-q4") == mixes["antirez-q2-q4"]["payload_bytes"]
    # DeepSeek's folder also has a drafter, and its FP8 is 4% smaller than the converter's Q8_0.
    assert 0.998 < size("official") / size("bartowski") < 1
    published = {each.nbytes for each in MODELS.values()}
    assert {sum(mix["file_bytes"]) for mix in mixes.values() if mix["file_bytes"]} <= published
