import hashlib
import os
import shutil

import pytest

from finback.cli.main import main
from finback.core.errors import ModelFileError, OptionError
from finback.weights.checkpoint import open_checkpoint
from finback.weights.synth import write_synthetic

# The files from which the golden logits were computed.
MINI_Q2 = "95cf6cd003fae82b36e2f0dbf0d051d8196a5d1a26e411fcd5838cba27c8af00"
MINI_Q4 = "5820c5e7bfb164b2e572f8bd13d2ad25ad21bbaf2b0aa2d93f39d84332f0bb03"
SLICE_Q2 = "1c50fd3f1335d37b0adae4a211e74fe7740e70f3204d991a753dc38fb845a452"
# The independent generator's file for `mini` with skewed routing.
MINI_SKEWED = "7ba458451ded906d2be28cb32cef9a4b90de80425cd4c36c8e0fd7fd6818aa75"


def sha256(path):
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def test_mini_has_the_bytes_of_the_goldens(mini_q2, mini_q4):
    assert (sha256(mini_q2), sha256(mini_q4)) == (MINI_Q2, MINI_Q4)


def test_skewed_routing_has_the_bytes_of_the_independent_generator(tmp_path, capsys):
    path = tmp_path / "skewed.gguf"
    command = ["synth", "mini", str(path), "--routing", "skewed"]
    assert main(command) == 0
    assert sha256(path) == MINI_SKEWED
    assert main([*command, "--drafter", "mtp"]) != 0
    assert "--routing is for a model" in capsys.readouterr().err


@pytest.mark.slow
def test_slice_has_the_bytes_of_the_goldens(tmp_path):
    path = tmp_path / "slice.gguf"
    write_synthetic(path, "slice")
    digest = sha256(path)
    path.unlink()  # pytest keeps its folders, and this takes 2.5 GiB
    assert digest == SLICE_Q2


def test_progress_rises_to_the_size_of_the_weights(tmp_path):
    reports = []
    write_synthetic(tmp_path / "m.gguf", "mini", progress=lambda _, *counts: reports.append(counts))
    size = sum(tensor.nbytes for tensor in open_checkpoint(tmp_path / "m.gguf").tensors.values())
    assert reports == sorted(set(reports))
    assert reports[0][0] < size
    assert reports[-1] == (size, size)


def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "model.gguf"
    path.write_bytes(b"old")

    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_synthetic(path, "mini", progress=interrupt)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == b"old"


def test_a_link_is_written_through(tmp_path):
    link = tmp_path / "link.gguf"
    link.symlink_to(tmp_path / "target.gguf")
    write_synthetic(link, "mini")
    assert link.is_symlink()
    assert sha256(tmp_path / "target.gguf") == MINI_Q2


def test_a_disk_that_is_too_small_is_refused_before_writing(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=10 << 20)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(ModelFileError, match=r"takes [0-9.]+ MiB, and its disk has 10.0 MiB free"):
        write_synthetic(tmp_path / "model.gguf", "mini")
    assert not list(tmp_path.iterdir())


def test_bad_arguments_are_named(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OptionError, match=r"no preset 'pro'. Choose from flash, slice, mini"):
        write_synthetic(tmp_path / "model.gguf", "pro")
    with pytest.raises(OptionError, match="no mix 'q8'"):
        write_synthetic(tmp_path / "model.gguf", "mini", "q8")
    with pytest.raises(ModelFileError, match="No such file or directory"):
        write_synthetic(tmp_path / "absent" / "model.gguf", "mini")
    with pytest.raises(ModelFileError, match="not a regular file"):
        write_synthetic(tmp_path / "pipe", "mini")
