"""The disk tier, with real files and the fake stage."""

import errno
import fcntl
import logging
import os
import shutil
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from finback import OptionError
from finback.core.sampling import Sampling
from finback.engine.cache import disk, files
from support.caching import Cached, finished, text
from support.fake_stage import LAYER_KEYS, alone
from support.waiting import PATIENCE, eventually

PROMPT = text(0, 5000)  # has segments that end at 2,048, 4,096 and 4,992


@pytest.fixture
def folder(tmp_path):
    """With the segments of `PROMPT`."""
    with Cached(folder=tmp_path / "cache") as cached:
        cached.ask(PROMPT)
    return tmp_path / "cache"


def metadata(path):
    with safe_open(path, "numpy") as file:
        return file.metadata()


def segment_from(folder, start):
    (path,) = [path for path in folder.iterdir() if metadata(path)["start"] == str(start)]
    return path


def size(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def warnings(caplog):
    return [record.message for record in caplog.records if record.levelno >= logging.WARNING]


def test_a_new_engine_resumes_and_reads_only_the_snapshot_that_it_needs(folder, monkeypatch):
    read_part, reads = files.read_part, []
    monkeypatch.setattr(files, "read_part", lambda *of: reads.append(of[2]) or read_part(*of))
    with Cached(folder=folder) as cached:
        assert cached.ask(PROMPT).cached_tokens == 4992
        assert sorted(reads) == ["pages"] * 3 + ["snapshot"]
        assert cached.ask([*PROMPT[:3000], 0]).cached_tokens == 2048
        assert reads[4:] == ["snapshot"]


def test_only_the_owner_can_read_it(folder):
    assert folder.stat().st_mode & 0o777 == 0o700
    assert [path.stat().st_mode & 0o777 for path in folder.iterdir()] == [0o600] * 3


def test_a_prompt_is_written_while_it_is_answered_and_closing_writes_the_reply(tmp_path):
    with Cached(folder=tmp_path, ctx=2**20, pages=2**13) as cached:
        generation = cached.engine.submit(PROMPT, Sampling(), ignore_eos=True)
        eventually(lambda: len(list(tmp_path.glob("*.safetensors"))) >= 3)
        reply = [next(generation).id for _ in range(300)]
    with Cached(folder=tmp_path, ctx=2**20, pages=2**13) as cached:
        history = PROMPT + alone(PROMPT, 0, generation.completion_tokens)
        assert history[5000:5300] == reply
        assert cached.ask([*history, 5]).cached_tokens >= len(history) - 128


def test_a_model_that_is_left_open_is_flushed_when_python_exits(tmp_path):
    program = f"""
from pathlib import Path
from support.caching import *
cached = Cached(folder=Path({str(tmp_path)!r}))
generation = cached.engine.submit([5], Sampling(), ignore_eos=True)
[next(generation) for _ in range(200)]
"""
    command = [sys.executable, "-c", program]
    ended = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, check=True)
    assert ended.stderr == b""
    assert segment_from(tmp_path, 0).suffix == ".safetensors"


@pytest.fixture
def slow_read(monkeypatch):
    """Two events: a read has begun, and it may end."""
    read_part, reading, let_go = files.read_part, threading.Event(), threading.Event()

    def slow(*arguments):
        reading.set()
        assert let_go.wait(PATIENCE)
        return read_part(*arguments)

    monkeypatch.setattr(files, "read_part", slow)
    return reading, let_go


@pytest.mark.parametrize(
    ("slots", "pages", "passes"), [(2, 44, True), (1, 44, False), (2, 43, False)]
)
def test_a_request_passes_a_slow_read_if_it_leaves_it_room(folder, slow_read, slots, pages, passes):
    reading, let_go = slow_read
    with Cached(folder=folder, ctx=5120, slots=slots, pages=pages) as cached:
        slow, quick = cached.submit(PROMPT), cached.submit(text(1, 300))
        assert reading.wait(PATIENCE)
        if passes:
            finished(quick)
        else:
            eventually(lambda: cached.stats().waiting == 2)
            probe = cached.submit([5])
            eventually(lambda: cached.stats().waiting == 3)
            probe.cancel()
            assert (list(probe), cached.stage.batches) == ([], [])
        let_go.set()
        assert finished(slow).cached_tokens == 4992


def test_prompts_that_each_need_the_disk_read_one_at_a_time(folder, slow_read):
    reading, let_go = slow_read
    others = [text(seed, 300) for seed in (1, 2)]
    with Cached(folder=folder) as cached:
        for prompt in others:
            cached.ask(prompt)
    with Cached(folder=folder, host=0) as cached:
        first, cancelled, last = map(cached.submit, [PROMPT, *others])
        assert reading.wait(PATIENCE)
        cached.ask([5])
        cancelled.cancel()
        assert list(cancelled) == []
        let_go.set()
        assert [finished(each).cached_tokens for each in (first, last)] == [4992, 256]


def test_others_decode_while_a_read_is_slow_and_its_request_can_be_cancelled(folder, slow_read):
    reading, let_go = slow_read
    with Cached(folder=folder, host=0) as cached:
        decoding, cancelled = cached.submit([5], 100), cached.submit(PROMPT)
        assert reading.wait(PATIENCE)
        finished(decoding)
        cancelled.cancel()
        assert list(cancelled) == []
        cached.ask([6])
        let_go.set()
        assert cached.ask(PROMPT).cached_tokens == 4992
        assert cached.stats().cache_host_bytes == 0


def flip(tensor):
    def damage(path):
        content = path.read_bytes()
        place = content.index(load_file(path)[tensor].tobytes())
        path.write_bytes(content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :])

    return damage


def forge(part, change):
    """With checksums that are right, as a faulty release might write it."""

    def damage(path):
        header, parts = files.read_header(path), {"pages": {}, "snapshot": {}}
        for key, array in load_file(path).items():
            if key != "tokens":
                parts[key.split(".")[0]][int(key.split(".")[1])] = array
        if part == "header":
            header = replace(header, **change)
        else:
            parts[part] |= change
        path.write_bytes(files.encode(header, **parts))

    return damage


def make_pipe(path):
    path.unlink()
    os.mkfifo(path)


DAMAGES = {
    "fewer pages": forge("pages", {0: np.zeros((15, 128), np.uint8)}),
    "a longer snapshot": forge("snapshot", {0: np.zeros(257, np.uint8)}),
    "another type": forge("pages", {1: np.zeros((16, 4), np.int32)}),
    "no tokens": forge("header", {"tokens": b""}),
    "a pipe": make_pipe,
    "tokens": flip("tokens"),
    "pages": flip("pages.0"),
    "snapshot": flip("snapshot.0"),
    "cut short": lambda path: os.truncate(path, path.stat().st_size - 1),
    "empty": lambda path: path.write_bytes(b""),
    "no metadata": lambda path: save_file(load_file(path), path),
    "a layer less": lambda path: save_file(
        {key: array for key, array in load_file(path).items() if key != "pages.1"},
        path,
        metadata(path),
    ),
    "another segment": lambda path: path.write_bytes(segment_from(path.parent, 0).read_bytes()),
}


@pytest.mark.parametrize("running", [False, True])
@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_segment_is_dropped_with_one_line(folder, caplog, damage, running):
    path = segment_from(folder, 2048)
    if not running:
        DAMAGES[damage](path)
    with Cached(folder=folder) as cached:
        if running:
            DAMAGES[damage](path)
        reused = cached.ask([*PROMPT[:4100], 0]).cached_tokens
    if running and damage.endswith("tokens"):  # they were read, and checked, at the start
        assert reused == 4096
        return
    assert reused == 2048
    assert [path.name in line for line in warnings(caplog)] in ([True], [True, True])
    assert not path.exists()
    assert len(list(folder.iterdir())) == 2


def test_a_folder_that_is_cleared_under_a_running_engine_costs_only_time(folder):
    with Cached(folder=folder) as cached:
        shutil.rmtree(folder)
        assert cached.ask(PROMPT).cached_tokens == 0
    assert len(list(folder.iterdir())) == 3


@pytest.mark.parametrize(("host", "reused"), [(0, 0), (2**20, 4992)])
def test_a_full_disk_costs_only_the_cache(tmp_path, monkeypatch, caplog, host, reused):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(files, "encode", full)
    with Cached(folder=tmp_path, host=host) as cached:
        cached.ask(PROMPT)
        assert cached.ask(PROMPT).cached_tokens == reused
    assert "No space left on device" in warnings(caplog)[0]
    assert sum("Cannot write" in line for line in warnings(caplog)) == 1
    assert list(tmp_path.iterdir()) == []


def test_a_read_only_folder_is_reported_at_the_start_and_still_read(folder, monkeypatch, caplog):
    real_open = os.open

    def read_only(path, flags, *rest, **options):  # a mode would not stop root
        if Path(path).is_relative_to(folder) and flags & (os.O_WRONLY | os.O_RDWR):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        return real_open(path, flags, *rest, **options)

    monkeypatch.setattr(os, "open", read_only)
    with Cached(folder=folder) as cached:
        (warning,) = warnings(caplog)
        assert f"Cannot write the prefix cache in {folder}: Read-only file system." in warning
        assert cached.ask(PROMPT + text(1, 300)).cached_tokens == 4992
    assert len(list(folder.iterdir())) == 3


def test_a_stalled_disk_delays_no_request_and_closing_catches_up(tmp_path, monkeypatch):
    encode, let_go = files.encode, threading.Event()
    monkeypatch.setattr(files, "encode", lambda *of: let_go.wait(PATIENCE) and encode(*of))
    monkeypatch.setattr(disk, "MAX_BACKLOG", 1)
    with Cached(folder=tmp_path) as cached:
        cached.ask(PROMPT)
        queued = cached.stats().cache_disk_bytes
        let_go.set()
    assert queued < size(tmp_path) / 2
    with Cached(folder=tmp_path) as cached:
        assert cached.ask(PROMPT).cached_tokens == 4992


def test_a_dead_writers_leftover_is_removed_and_nothing_else(folder):
    dead, alive = (folder / f"v1-0-{name}.safetensors.partial" for name in "ab")
    dead.touch()
    (notes := folder / "notes.safetensors").write_text("Not ours.")
    with alive.open("wb") as writer:
        fcntl.flock(writer, fcntl.LOCK_EX)
        Cached(folder=folder, disk=0).close()
    assert set(folder.iterdir()) == {alive, notes}


def test_another_models_segments_are_never_used_and_count_against_the_budget(folder):
    theirs, budget = set(folder.iterdir()), size(folder) * 7 // 4
    with Cached(folder=folder, keys=(*LAYER_KEYS[:2], "changed"), disk=budget) as cached:
        assert cached.ask(PROMPT).cached_tokens == 0
    assert len(set(folder.iterdir()) - theirs) == 3
    assert theirs & set(folder.iterdir())
    assert size(folder) <= budget


def test_a_later_releases_segments_are_left_alone(folder, caplog):
    path = segment_from(folder, 0)
    save_file(load_file(path), path, metadata(path) | {"version": "2"})
    (renamed := folder / "v2-0-0.safetensors").write_text("Whatever it may hold.")
    with Cached(folder=folder, disk=0) as cached:
        assert cached.ask(PROMPT).cached_tokens == 0
    assert set(folder.iterdir()) == {path, renamed}
    assert warnings(caplog) == []


def test_side_requests_do_not_evict_a_long_conversation_from_disk(folder):
    budget = size(folder) * 3 // 2
    with Cached(folder=folder, disk=budget, host=0) as cached:
        for side in range(20):
            cached.ask(text(100 + side, 300))
        assert cached.ask(PROMPT).cached_tokens == 4992
    assert size(folder) <= budget


def test_two_engines_share_a_folder(folder):
    with Cached(folder=folder, host=0) as first, Cached(folder=folder, host=0) as second:
        longer = [each.submit(PROMPT + text(1, 3000)) for each in (first, second)]
        assert [finished(each).cached_tokens for each in longer] == [4992, 4992]
        first.ask(text(2, 300))
        second.ask(text(3, 300))
    with Cached(folder=folder) as cached:
        prompts = [PROMPT + text(1, 3000), text(2, 300), text(3, 300)]
        assert [cached.ask(each).cached_tokens for each in prompts] == [7936, 256, 256]


def test_a_folder_that_cannot_be_made_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OptionError, match=r"Cannot keep the prefix cache in .*Not a directory"):
        Cached(folder=tmp_path / "file" / "cache")


@pytest.mark.parametrize("running", [False, True])
@pytest.mark.parametrize("code", [errno.EMFILE, errno.EIO, errno.EACCES, errno.ENOMEM, None])
def test_a_passing_error_deletes_no_file(folder, monkeypatch, caplog, code, running):
    sound, first, opened = set(folder.iterdir()), segment_from(folder, 0), files._opened

    def failing(path):
        if path == first:
            raise OSError(code, os.strerror(code)) if code else MemoryError()
        return opened(path)

    with monkeypatch.context() as patch:
        if not running:
            patch.setattr(files, "_opened", failing)
        with Cached(folder=folder) as cached:
            patch.setattr(files, "_opened", failing)
            assert cached.ask(PROMPT).cached_tokens == 0
    assert "It is kept" in warnings(caplog)[0]
    assert sound <= set(folder.iterdir())
    for recomputed in set(folder.iterdir()) - sound:
        recomputed.unlink()
    with Cached(folder=folder) as cached:
        assert cached.ask(PROMPT).cached_tokens == 4992


def test_a_failed_look_at_the_folder_does_not_undo_a_write(tmp_path, monkeypatch):
    def no_descriptors(_):
        raise OSError(errno.EMFILE, "Too many open files")

    with monkeypatch.context() as patch, Cached(folder=tmp_path) as cached:
        patch.setattr("finback.engine.cache.folder.SCAN_SECONDS", -1)
        patch.setattr("finback.engine.cache.folder.Folder._scan", no_descriptors)
        cached.ask(PROMPT)
    assert len(list(tmp_path.iterdir())) == 3
