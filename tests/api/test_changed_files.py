"""A model's files change, or only seem to, while it loads and while it is in use."""

import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import finback
from finback import loading
from finback.api.private import take_stage
from finback.core.batch import Span
from finback.stage.interface import Recoverable, StepFuture
from finback.stage.loading.reader import map_file
from finback.stage.watched import watched
from finback.weights import inotify
from finback.weights.checkpoint import DEMO_PATH, open_checkpoint
from finback.weights.drafters.opening import with_drafter
from finback.weights.watch import FileWatch, open_watched
from support import layouts

pytestmark = pytest.mark.skipif(
    sys.platform != "linux", reason="needs inotify and the SIGBUS handler"
)

PROMPT = [5 + index % 50 for index in range(200)]


def overwrite(path):
    with path.open("r+b") as file:
        file.seek(-4096, os.SEEK_END)
        file.write(b"\x11" * 4096)


def write_through_a_mapping(path):
    np.memmap(path, np.uint8, "r+")[-4096:] = 17


def keeping_its_times(change):
    def change_and_restore(path):
        before = path.stat()
        change(path)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    return change_and_restore


def write_through_an_open_mapping(path):
    """The times are put back before the file is closed, so the events are those of a `touch`."""
    before = path.stat()
    mapping = np.memmap(path, np.uint8, "r+")
    mapping[-64:] = 17
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace_by_rename(path):
    other = shutil.copy(path, path.with_suffix(".new"))
    overwrite(other)
    other.replace(path)


def touch(path):
    subprocess.run(["touch", path], check=True)


CHANGES = {
    "overwritten": overwrite,
    "truncated": lambda path: os.truncate(path, 4096),
    "emptied": lambda path: os.truncate(path, 0),
    "copied over": lambda path: path.write_bytes(path.read_bytes()[::-1]),
    "written through a mapping": write_through_a_mapping,
    "overwritten, with its times kept": keeping_its_times(overwrite),
    "mapped, with its times kept": keeping_its_times(write_through_a_mapping),
    "mapped and touched": lambda path: (write_through_a_mapping(path), touch(path)),
    "touched and mapped": lambda path: (touch(path), write_through_a_mapping(path)),
}
HARMLESS = {
    "touch": touch,
    "utime": lambda path: os.utime(path, (1, 1)),
    "chmod": lambda path: path.chmod(0o400),
    "link": lambda path: path.with_suffix(".link").hardlink_to(path),
    "read": Path.read_bytes,
    "move": lambda path: path.rename(path.with_suffix(".old")),
    "delete": Path.unlink,
    "replace": replace_by_rename,
}


@pytest.fixture
def path(tmp_path):
    return shutil.copyfile(DEMO_PATH, tmp_path / "model.gguf")


def load(path, **options):
    return finback.load(path, devices=["cpu"], ctx=512, max_streams=1, **options)


def ids(model, prompt=PROMPT):
    return [token.id for token in model.submit(prompt, max_tokens=4, temperature=0)]


@pytest.mark.parametrize("change", CHANGES)
def test_every_change_is_noticed_for_good(path, change):
    watch = FileWatch(open_checkpoint(path))
    CHANGES[change](path)
    for _ in range(2):
        with pytest.raises(finback.ModelFileError, match=r"model\.gguf has changed"):
            watch.check()


@pytest.mark.parametrize("deed", HARMLESS)
def test_what_leaves_the_open_file_intact_passes_and_hides_no_later_write(path, deed):
    watch = FileWatch(open_checkpoint(path))
    with path.open("rb") as held:
        HARMLESS[deed](path)
        watch.check()
        watch.check()
        same_file = Path(f"/proc/self/fd/{held.fileno()}")
        same_file.chmod(0o600)
        overwrite(same_file)
    with pytest.raises(finback.ModelFileError, match="written to"):
        watch.check()


def test_without_inotify_a_new_time_counts_as_a_change_and_a_replacement_does_not(
    path, monkeypatch
):
    monkeypatch.setattr(inotify.Inotify, "add", lambda *_: None)
    watch = FileWatch(open_checkpoint(path))
    replace_by_rename(path)
    watch.check()
    watch = FileWatch(open_checkpoint(path))
    os.utime(path, (1, 1))
    with pytest.raises(finback.ModelFileError, match="written to"):
        watch.check()


def test_every_shard_and_the_drafter_are_watched(tmp_path, mini_q2, mini_drafters):
    sharded = open_checkpoint(layouts.write_official(tmp_path / "shards", layouts.random_model()))
    drafter = shutil.copyfile(mini_drafters["mtp"], tmp_path / "drafter.gguf")
    cases = [(sharded, shard) for shard in sharded.files]
    assert len(cases) > 2
    for checkpoint, file in [*cases, (with_drafter(open_checkpoint(mini_q2), drafter), drafter)]:
        watch = FileWatch(checkpoint)
        with file.open("ab") as appended:
            appended.write(b"\0")
        with pytest.raises(finback.ModelFileError, match=file.name):
            watch.check()


def test_headers_are_read_again_if_the_file_changed_before_it_was_watched(path, mini_q2):
    opened = []

    def open_and_copy_over():
        opened.append(open_checkpoint(path))
        if len(opened) == 1:
            shutil.copyfile(mini_q2, path)
        return opened[-1]

    checkpoint, _ = open_watched(open_and_copy_over)
    assert checkpoint.config == open_checkpoint(mini_q2).config


@pytest.mark.parametrize("change", [overwrite, CHANGES["truncated"], replace_by_rename])
def test_a_change_during_the_load_fails_it(path, change):
    pending = [change]
    with pytest.raises(finback.ModelFileError, match=r"model\.gguf has changed"):
        load(path, progress=lambda *_: pending and pending.pop()(path))


@pytest.mark.parametrize("change", ["overwritten", "truncated"])
def test_a_change_in_mid_step_fails_the_request_and_poisons_no_cache(path, tmp_path, change):
    folder = tmp_path / "cache"
    with load(path, kv_disk_dir=folder) as model:
        stage = take_stage(model)
        step = stage.step

        def change_and_step(*arguments, **options):
            CHANGES[change](path)
            return step(*arguments, **options)

        stage.step = change_and_step
        generation = model.submit(PROMPT)
        with pytest.raises(finback.EngineError, match=r"model\.gguf has changed"):
            next(generation)
        assert model.fatal
        assert "has changed" in model.failure
    assert list(folder.iterdir()) == []


def test_routing_tables_that_are_overwritten_in_mid_step_crash_no_kernel(path):
    tables = [each for each in open_checkpoint(path).tensors.values() if "tid2eid" in each.name]
    assert tables
    with load(path) as model:
        stage = take_stage(model)
        step = stage.step

        def overwrite_and_step(*arguments, **options):
            for table in tables:
                np.memmap(path, np.uint8, "r+", table.offset, table.nbytes)[:] = 0x7F
            return step(*arguments, **options)

        stage.step = overwrite_and_step
        with pytest.raises(finback.EngineError, match="written to"):
            ids(model)


def test_a_model_answers_alike_after_a_touch_and_a_replacement_and_closes_its_files(path):
    with load(path) as model:
        before = ids(model)
        touch(path)
        assert ids(model) == before
        replace_by_rename(path)
        assert ids(model) == before
    held = [os.path.realpath(each) for each in Path("/proc/self/fd").iterdir()]
    assert not [each for each in held if path.name in each and str(path.parent) in each]


def test_a_failed_read_of_a_mapping_is_blamed_only_on_those_who_mapped_it(path):
    content, checkpoint = path.read_bytes(), open_checkpoint(path)
    data = map_file(path)
    os.truncate(path, 0)
    assert data.sum() == 0
    path.write_bytes(content)
    FileWatch(checkpoint).check()


def test_any_other_bus_error_still_ends_the_process(path, tmp_path):
    program = f"""
import ctypes, mmap, os
from finback.weights import bus_errors
def mapped(name):
    with open(name, "w+b") as file:
        file.truncate(8192)
        mapping = mmap.mmap(file.fileno(), 0)
        file.truncate(0)
    return mapping
ours, other = mapped({str(path)!r}), mapped({str(tmp_path / "other")!r})
address = ctypes.addressof(ctypes.c_char.from_buffer(ours))
bus_errors.guard(ours, address, os.stat({str(path)!r}))
print(ours[5000], len(bus_errors.faulted_inodes(-1)), flush=True)
other[0]
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, cwd=tmp_path)
    assert (ended.stdout, ended.returncode) == (b"0 1\n", -signal.SIGBUS)


class Recorder:
    """A stage that keeps the keywords of its step, and adds a save once that has run."""

    def __init__(self, save):
        self.save = save

    def step(self, batch, hidden=None, **options):
        self.options, saves = options, []
        return StepFuture(wait=lambda: saves.append(self.save) or [], saves=saves)


class RecoverableRecorder(Recorder):
    outage = resume = disconnect = lambda self: "reached"


@pytest.fixture
def placement(path):
    return loading.place(open_checkpoint(path), loading.Options(devices=["cpu"])).placement


def test_saves_that_arrive_after_the_tokens_are_checked_too(path, placement):
    inner = Recorder(save=lambda: overwrite(path) or [])
    stage = watched(inner, placement, FileWatch(open_checkpoint(path)))
    future = stage.step([Span(slot=0, start=0, tokens=[1], pages=(0,))], background=True)
    assert inner.options == {"background": True}
    with pytest.raises(finback.ModelFileError, match="written to"):
        future.result()
    inner.options = None
    with pytest.raises(finback.ModelFileError, match="written to"):
        stage.step([]).result()
    assert inner.options is None


def test_only_a_stage_that_goes_on_reading_its_files_is_watched(path, placement):
    watch, inner = FileWatch(open_checkpoint(path)), Recorder(None)

    def on_gpu(cold_experts):
        part = replace(placement.stages[0], device="cuda:0", cold_experts=cold_experts)
        return watched(inner, replace(placement, stages=(part,)), watch)

    assert on_gpu(cold_experts=0) is inner
    assert on_gpu(cold_experts=1).inner is inner
    assert not isinstance(on_gpu(cold_experts=1), Recoverable)
    cluster = watched(RecoverableRecorder(None), placement, watch)
    assert isinstance(cluster, Recoverable)
    assert cluster.outage() == "reached"


def test_a_mapped_write_that_looks_like_a_touch_is_noticed(path):
    watch = FileWatch(open_checkpoint(path))
    write_through_an_open_mapping(path)
    with pytest.raises(finback.ModelFileError, match="written to"):
        watch.check()
