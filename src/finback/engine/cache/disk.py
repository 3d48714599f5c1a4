"""The disk tier: which entries have a file, within the budget. `folder.py` does the work."""

import logging
import time
from collections.abc import Collection, Iterable
from concurrent.futures import Future

from finback.core.saved_kv import ByLayer
from finback.core.units import MIB, format_bytes
from finback.engine.cache import files
from finback.engine.cache.folder import Folder
from finback.engine.cache.ranking import SLACK, Ranking
from finback.engine.cache.settings import DiskSettings
from finback.engine.cache.tree import SALTED, TOKEN, Entry, File, kv_bytes

log = logging.getLogger(__name__)

MAX_BACKLOG = 256 * MIB  # the limit on queued writes, which hold their KV cache in memory
PAUSE_SECONDS = 30.0  # how long writing stops after a failed write


class Disk:
    """The prefix cache's disk tier, which decides what to write and what to evict.

    An entry has its `file` from when the write is queued. A read waits for that write.
    """

    def __init__(self, settings: DiskSettings, root: Entry, ranking: Ranking) -> None:
        self.folder = Folder(settings)
        self.bytes = 0  # the size of this cache's own files
        self._ranking = ranking
        self._filed: dict[Entry, File] = {}
        self._writes: dict[Entry, Future[None]] = {}  # oldest first
        self._paused_until = 0.0
        self._load(root)
        log.info(
            "The prefix cache in %s has %d entries for this model, in %s.",
            settings.folder,
            len(self._filed),
            format_bytes(self.bytes),
        )
        try:
            self.folder.probe()
        except OSError as error:
            self._pause(error)

    def add(self, tips: Iterable[Entry], locked: Collection[Entry], *, last: bool) -> list[Entry]:
        """Queue a write for each entry on the paths to `tips` that has no file.

        Returns the entries whose files were evicted to make room, which are never `locked` ones.
        What a slow or failing disk cannot take now is left out, unless this is the `last` chance.
        """
        backlog = sum(self._filed[entry].size for entry in self._writes)
        paused = time.monotonic() < self._paused_until
        new: dict[Entry, files.Header] = {}
        for entry in (each for tip in tips for each in tip.path() if each.file is None):
            if not last and (paused or backlog > MAX_BACKLOG):
                break
            header = new[entry] = self._header(entry)
            size = files.max_bytes(header, kv_bytes(entry.pages) + kv_bytes(entry.snapshot))
            self._file(entry, File(self.folder.file_name(entry.name), size, header.has_snapshot))
            backlog += size
        evicted = self._trim(locked)
        for entry, header in new.items():
            if entry.file:
                assert entry.pages is not None
                self._writes[entry] = self.folder.write(header, entry.pages, entry.snapshot)
        return evicted

    def read(self, entry: Entry, part: files.Part) -> Future[ByLayer]:
        return self.folder.read(entry, part, self._writes.get(entry))

    def remove(self, entry: Entry) -> None:
        if write := self._writes.pop(entry, None):
            write.cancel()
        if file := self._filed.pop(entry, None):
            self.folder.remove(file.name)
            self.bytes -= file.size
            entry.file = None

    def set_aside(self, entry: Entry) -> None:
        """Forget an entry's file without deleting it."""
        self._writes.pop(entry, None)
        if file := self._filed.pop(entry, None):
            self.folder.set_aside(file)
            self.bytes -= file.size
            entry.file = None

    def failed(self) -> list[Entry]:
        """Return the entries whose writes failed since the last call, and forget their files."""
        failed = []
        for entry, write in list(self._writes.items()):
            if not write.done():
                break
            del self._writes[entry]
            if error := write.exception():
                self._pause(error)
                self.remove(entry)
                failed.append(entry)
        return failed

    def close(self) -> None:
        self.folder.close()
        self.failed()

    def _pause(self, error: BaseException) -> None:
        if time.monotonic() >= self._paused_until:
            self._paused_until = time.monotonic() + PAUSE_SECONDS
            log.warning(
                "Cannot write the prefix cache in %s: %s. Requests go on, and add nothing to it.",
                self.folder.settings.folder,
                getattr(error, "strerror", None) or error,
            )

    def _header(self, entry: Entry) -> files.Header:
        assert entry.parent is not None
        return files.Header(
            name=entry.name,
            # A release that knows no salts finds no such parent, and so cannot serve the entry.
            parent=entry.parent.name or entry.salt,
            start=entry.start,
            tokens=entry.tokens,
            layer_keys=self.folder.settings.layer_keys,
            has_snapshot=entry.snapshot is not None,
        )

    def _file(self, entry: Entry, file: File) -> None:
        entry.file = self._filed[entry] = file
        self.bytes += file.size

    def _trim(self, locked: Collection[Entry]) -> list[Entry]:
        """Delete files until the folder is within its budget, foreign ones first.

        Returns the entries that have lost their files.
        """
        foreign_files = self.folder.foreign_files
        excess = self.bytes - self.folder.settings.budget_bytes
        excess += sum(foreign.size for foreign in foreign_files.values())
        if excess <= 0:
            return []
        excess += self.folder.settings.budget_bytes // SLACK
        for name, foreign in sorted(foreign_files.items(), key=lambda item: item[1].modified):
            if excess > 0 and foreign.removable:
                excess -= foreign.size
                self.folder.remove(name)
        if excess <= 0:
            return []
        evicted = []
        for entry in self._ranking.order(self._filed):
            if excess <= 0:
                break
            if entry not in locked:
                excess -= self._filed[entry].size
                self.remove(entry)
                evicted.append(entry)
        return evicted

    def _load(self, root: Entry) -> None:
        """Rebuild the tree under `root` from the headers of this model's files."""
        found = list(self.folder.entries())
        by_name = {root.name: root}
        for header, file in sorted(found, key=lambda each: each[0].start):
            parent, length = by_name.get(header.parent), len(header.tokens) // TOKEN.itemsize
            salt = parent.salt if parent else ""
            if header.parent.startswith(SALTED):
                parent, salt = root, header.parent
            if parent is None and self.folder.file_name(header.parent) in self.folder.unread:
                self.folder.set_aside(file)
                continue
            if parent is None or parent.end != header.start:
                self.folder.remove(file.name)  # nothing leads to it any more
                continue
            entry = by_name[header.name] = Entry(
                parent=parent,
                end=parent.end + length,
                tokens=header.tokens,
                name=header.name,
                salt=salt,
            )
            parent.children.append(entry)
            self._file(entry, file)
        for header, _ in found:
            if (tip := by_name.get(header.name)) and not tip.children:
                self._ranking.stamp(tip)
