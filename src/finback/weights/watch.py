"""Notices that a model's files no longer hold the bytes that were loaded.

Every change to a file moves its ctime, which no program can set back. So a file whose status is as
it was is sound. A file whose status has moved counts as changed, unless something harmless accounts
for that: inotify shows a `touch`, a chmod, a link or a rename, and no sign of a writer.

The files are held open, so one that is replaced by a rename is still the one that is watched.
"""

import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from finback.core.errors import ModelFileError
from finback.weights import bus_errors, inotify
from finback.weights.checkpoint import Checkpoint
from finback.weights.faults import naming

EVENT_DELAY_MS = 50  # an event is queued a little after the change that it reports
SAMPLES, SAMPLE_BYTES = 64, 64  # of each file, compared before a new status is accepted
CLOCK_SLACK_SECONDS = 5.0  # for coarse file times, and a file server's own clock

_ADVICE = (
    "Load the model again. To update a file that is in use, write the new one under another name "
    "and rename it."
)


class _File:
    """One open file, its last sound status, and what inotify has said about it since."""

    def __init__(self, path: Path, descriptor: int) -> None:
        self.path = path
        self.descriptor = descriptor
        self.status = os.fstat(descriptor)
        self._samples = self._sample()
        self.written = False
        self._had_writer = False  # it may have written through a mapping, which makes no event
        self._relabelled = False  # its times, mode, links or name were set
        self._touched = False  # by a program that had it open for writing, as `touch` has
        self._last_event = 0

    def note(self, kind: int) -> None:
        if kind & inotify.MODIFY:
            self.written = True
        elif kind & (inotify.ATTRIB | inotify.MOVE_SELF):
            self._relabelled = True
        elif kind & inotify.CLOSE_WRITE and self._last_event & inotify.ATTRIB:
            self._touched = True  # `touch` opens a file for writing, sets its times and closes it
            return
        elif kind & (inotify.CLOSE_WRITE | inotify.OVERFLOW):
            self._had_writer = True
        self._last_event = kind

    def accept(self, status: os.stat_result) -> bool:
        """Take a new status for the sound one, if a harmless cause accounts for it."""
        old = self.status
        if self.written or self._had_writer or status.st_size != old.st_size:
            return False
        if status.st_mtime_ns == old.st_mtime_ns:
            # A writer that put the old times back is no `touch`.
            harmless = not self._touched and (self._relabelled or _labels(status) != _labels(old))
        else:  # whoever opened it after its times were set may be writing
            harmless = self._relabelled and bool(self._last_event & inotify.ATTRIB)
        harmless = harmless and self._sample() == self._samples  # a mapped write makes no event
        if harmless:
            self.status = status
            if _stamp(os.fstat(self.descriptor)) == _stamp(status):  # or the events explain more
                self._relabelled = self._touched = False
        return harmless

    def _sample(self) -> bytes:
        stride = max(self.status.st_size // SAMPLES, SAMPLE_BYTES)
        starts = range(0, self.status.st_size, stride)
        return b"".join(os.pread(self.descriptor, SAMPLE_BYTES, start) for start in starts)


class FileWatch:
    """Watches the files of a checkpoint and of its drafter, until it is closed or dropped.

    Any thread may check. Once a check has failed, so does every later one.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._began = bus_errors.moment()
        self._lock = threading.Lock()
        self._failure: str | None = None
        self._files: list[_File] = []
        self._numbered: dict[int | None, list[_File]] = {}
        self._inotify = inotify.Inotify()
        self.close = weakref.finalize(self, _close, self._files, self._inotify)
        self.close.atexit = False  # an engine that is open at exit still finishes its step
        for path in _files_of(checkpoint):
            with naming(path):
                file = _File(path.absolute(), os.open(path, os.O_RDONLY | os.O_NONBLOCK))
            self._files.append(file)
            self._numbered.setdefault(self._inotify.add(file.descriptor), []).append(file)

    def check(self) -> None:
        """Raise `ModelFileError` unless all that has been read from the files so far is sound."""
        with self._lock:
            self._failure = self._failure or self._find_change()
        if self._failure:
            raise ModelFileError(self._failure)

    def glance(self) -> None:
        """Do `check` if inotify has seen a write. This costs one call for any number of files."""
        with self._lock:
            self._read_events()
        if self._failure or any(file.written for file in self._files):
            self.check()

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Check the files around a block that opens them by name, and blame them if it fails.

        Here a replacement is a fault too, or one file's header would describe another's weights.
        """
        self._check_names()
        try:
            yield
        except Exception:
            self._check_names()
            raise
        self._check_names()

    def _check_names(self) -> None:
        """Do `check`, and also raise if a file's name has come to mean another file."""
        self.check()
        for file in self._files:
            try:
                same = os.path.samestat(file.path.stat(), file.status)
            except OSError:  # whatever opens it next will say so
                continue
            if not same:
                raise _replaced(file.path)

    def changed_since(self, moment: float) -> bool:
        """Whether any file's status may be newer than `moment`, which is by `time.time`."""
        return any(file.status.st_ctime > moment - CLOCK_SLACK_SECONDS for file in self._files)

    def _find_change(self) -> str | None:
        moved = []
        for file in self._files:
            try:
                status = os.fstat(file.descriptor)
            except OSError as error:  # a file server may have lost it
                return _changed(file, f"can no longer be read ({error.strerror})")
            if _stamp(status) != _stamp(file.status):
                moved.append((file, status))
        self._read_events()  # after the statuses, so that it covers whatever moved them
        for file, status in moved:
            if status.st_size < file.status.st_size:
                return _changed(file, "was truncated")
            if not file.accept(status):
                self._read_events(EVENT_DELAY_MS)
                file.written = not file.accept(status)
        faulted = bus_errors.faulted_inodes(self._began)
        for file in self._files:
            if file.written:
                return _changed(file, "was written to")
            if faulted and (file.status.st_dev, file.status.st_ino) in faulted:
                return _changed(file, "was truncated, or its disk failed a read,")
        return None

    def _read_events(self, wait_ms: int = 0) -> None:
        for number, kind in self._inotify.events(wait_ms):
            for file in self._files if kind & inotify.OVERFLOW else self._numbered[number]:
                file.note(kind)


def open_watched(open_headers: Callable[[], Checkpoint]) -> tuple[Checkpoint, FileWatch]:
    """Open a checkpoint, with a watch that vouches for its headers as well as its weights."""
    began = time.time()
    checkpoint = open_headers()
    watch = FileWatch(checkpoint)
    # Only the headers tell which files to watch, so they were read unwatched.
    if watch.changed_since(began):
        watched = _files_of(checkpoint)
        with watch.loading(), _without_warnings():
            checkpoint = open_headers()
        if _files_of(checkpoint) != watched:
            raise _replaced(checkpoint.path)
    return checkpoint, watch


@contextmanager
def _without_warnings() -> Iterator[None]:
    """Silence the readers of headers, which have given their warnings once already."""
    log = logging.getLogger("finback.weights")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)


def _files_of(checkpoint: Checkpoint) -> list[Path]:
    drafter = checkpoint.drafter.checkpoint.files if checkpoint.drafter else ()
    return list(dict.fromkeys([*checkpoint.files, *drafter]))


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _labels(status: os.stat_result) -> tuple[int, int, int, int]:
    return status.st_nlink, status.st_mode, status.st_uid, status.st_gid


def _changed(file: _File, how: str) -> str:
    return f"The model file {file.path} has changed: it {how} while in use. {_ADVICE}"


def _replaced(path: Path) -> ModelFileError:
    return ModelFileError(
        f"The model file {path} has changed: it was replaced before it had loaded. Load it again."
    )


def _close(files: list[_File], events: inotify.Inotify) -> None:
    events.close()
    while files:
        os.close(files.pop().descriptor)
