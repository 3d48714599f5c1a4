"""The folder of the disk tier, and the threads that keep its work off the engine's.

A file is written under a temporary name and then renamed, and never changes afterwards. Names are
unique, so processes that share the folder can at worst delete each other's files. Nothing is
synced: what a power cut leaves half written fails its checksum.
"""

import fcntl
import hashlib
import logging
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from finback.core.batch import pages_for
from finback.core.errors import OptionError
from finback.core.saved_kv import ByLayer
from finback.engine.cache import files
from finback.engine.cache.settings import DiskSettings
from finback.engine.cache.tree import File, Segment

log = logging.getLogger(__name__)

READERS = 4
SCAN_SECONDS = 10.0  # the least time between looks at what other processes have written
_NAME = re.compile(r"v(\d+)-\w+-\w+\.safetensors(\.partial)?", re.ASCII)

Result = TypeVar("Result")


class ForeignFile(NamedTuple):
    """A file of another model, process or release. It counts against the budget."""

    modified: int
    size: int
    removable: bool


class Folder:
    """The file operations of the disk tier, run on one writer thread and several readers.

    Call its methods from one thread. Only the constructor, `segments`, `probe` and `close` block.
    """

    def __init__(self, settings: DiskSettings) -> None:
        self.settings = settings
        self.foreign_files: dict[str, ForeignFile] = {}  # by name; the writer replaces it whole
        model = hashlib.blake2b("\n".join(settings.layer_keys).encode(), digest_size=16)
        self._prefix = f"v{files.VERSION}-{model.hexdigest()}-"
        self._path = settings.folder
        self._ours: set[str] = set()  # only the writer thread uses it, once that has started
        self._newer: set[str] = set()
        self.unread: set[str] = set()  # this model's files that a passing error put out of use
        self._scanned_at = 0.0
        try:
            self._path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._scan()
        except OSError as error:
            raise OptionError(
                f"Cannot keep the prefix cache in {self._path}: {error.strerror}."
            ) from None
        self._writer = ThreadPoolExecutor(1, "finback-cache-writer")
        self._readers = ThreadPoolExecutor(READERS, "finback-cache-reader")

    def segments(self) -> Iterator[tuple[files.Header, File]]:
        """Take over this model's files and yield them, the least recently used first.

        Call it before any other work. Damaged files are deleted, and unreadable ones left alone.
        """
        for name, foreign in sorted(self.foreign_files.items(), key=lambda item: item[1].modified):
            if not name.startswith(self._prefix):
                continue
            try:
                header = files.read_header(self._path / name)
                if name != self.file_name(header.name) or (
                    header.layer_keys != self.settings.layer_keys
                ):
                    raise files.DamagedError("it holds another segment than its name says")
            except files.NewerVersionError:
                self._newer.add(name)
                self.foreign_files[name] = foreign._replace(removable=False)
            except (files.DamagedError, OSError, MemoryError) as error:
                self.report(name, error)
                if files.is_lost(error):
                    del self.foreign_files[name]
                    self._unlink(name)
                else:
                    self.unread.add(name)
            else:
                del self.foreign_files[name]
                self._ours.add(name)
                yield header, File(name, foreign.size, header.has_snapshot)

    def probe(self) -> None:
        """Try a write that leaves no file, to raise the `OSError` that a real one would."""
        with tempfile.TemporaryFile(dir=self._path, buffering=0) as file:
            file.write(b"\0")

    def file_name(self, segment: str) -> str:
        return f"{self._prefix}{segment}.safetensors"

    def report(self, name: str, error: BaseException) -> None:
        reason = getattr(error, "strerror", None) or error
        path = self._path / name
        if files.is_lost(error):
            log.warning("Dropped the prefix cache's segment %s: %s.", path, reason)
        else:
            log.warning("Cannot read the prefix cache's segment %s: %s. It is kept.", path, reason)

    def write(self, header: files.Header, pages: ByLayer, snapshot: ByLayer | None) -> Future[None]:
        return _submit(self._writer, partial(self._write, header, pages, snapshot))

    def read(
        self, segment: Segment, part: files.Part, written: Future[None] | None
    ) -> Future[ByLayer]:
        """Start reading a part of a segment, which waits for the queued write `written` if any."""
        sizes, leading = self.settings.snapshot_bytes, []
        if part == "pages":
            sizes, leading = self.settings.page_bytes, [pages_for(segment.end - segment.start)]
        shapes = {layer: (*leading, size) for layer, size in sizes.items()}

        def read() -> ByLayer:
            if written:
                written.result()
            return files.read_part(
                self._path / self.file_name(segment.name), segment.name, part, shapes
            )

        return _submit(self._readers, read)

    def remove(self, name: str) -> None:
        self.foreign_files.pop(name, None)
        _submit(self._writer, partial(self._unlink, name))

    def set_aside(self, file: File) -> None:
        """Stop using a file, and leave it for the next process. It counts as a foreign one."""
        self.unread.add(file.name)
        self.foreign_files[file.name] = ForeignFile(time.time_ns(), file.size, removable=True)
        _submit(self._writer, partial(self._ours.discard, file.name))

    def touch(self, name: str) -> None:
        """Update a file's time, which tells the next process that it was used.

        A failure changes only what that process evicts.
        """
        _submit(self._writer, partial(os.utime, self._path / name))

    def close(self) -> None:
        """Cancel the queued reads, and wait for every write."""
        self._readers.shutdown(cancel_futures=True)
        self._writer.shutdown()

    def _write(self, header: files.Header, pages: ByLayer, snapshot: ByLayer | None) -> None:
        name = self.file_name(header.name)
        unfinished = self._path / f"{name}.partial"
        self._path.mkdir(mode=0o700, parents=True, exist_ok=True)  # a user may clear it at any time
        descriptor = os.open(unfinished, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            with os.fdopen(descriptor, "wb") as file:
                with suppress(OSError):  # some network file systems have no locks
                    fcntl.flock(file, fcntl.LOCK_EX)  # held for as long as its writer lives
                file.write(files.encode(header, pages, snapshot))
                file.flush()
                unfinished.rename(self._path / name)
        finally:
            unfinished.unlink(missing_ok=True)
        self._ours.add(name)
        if time.monotonic() - self._scanned_at > SCAN_SECONDS:
            with suppress(OSError):  # the write has succeeded, and the next one scans again
                self._scan()

    def _unlink(self, name: str) -> None:
        self._ours.discard(name)
        with suppress(OSError):
            (self._path / name).unlink()

    def _scan(self) -> None:
        """List the foreign files afresh, and delete unfinished ones whose writers have died."""
        foreign_files = {}
        with os.scandir(self._path) as listing:
            for item in listing:
                if item.name in self._ours or not (match := _NAME.fullmatch(item.name)):
                    continue
                removable = int(match[1]) <= files.VERSION and item.name not in self._newer
                with suppress(OSError):  # it has gone meanwhile, or its writer is alive
                    if not match[2]:
                        status = item.stat()
                        foreign_files[item.name] = ForeignFile(
                            status.st_mtime_ns, status.st_size, removable
                        )
                    elif removable:
                        _remove_unless_locked(Path(item.path))
        self.foreign_files, self._scanned_at = foreign_files, time.monotonic()


def _remove_unless_locked(path: Path) -> None:
    with path.open("rb+") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        path.unlink()


def _submit(threads: ThreadPoolExecutor, work: Callable[[], Result]) -> Future[Result]:
    try:
        return threads.submit(work)
    except RuntimeError:  # Python is exiting with the model still open, and has ended the threads
        future: Future[Result] = Future()
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)
        return future
