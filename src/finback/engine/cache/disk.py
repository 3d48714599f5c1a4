"""The disk tier: which segments have a file, within the budget. `folder.py` does the work."""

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
from finback.engine.cache.tree import SALTED, TOKEN, File, Segment, kv_bytes

log = logging.getLogger(__name__)

MAX_BACKLOG = 256 * MIB  # the limit on queued writes, which hold their KV cache in memory
PAUSE_SECONDS = 30.0  # how long writing stops after a failed write


class Disk:
    """The prefix cache's disk tier, which decides what to write and what to evict.

    A segment has its `file` from when the write is queued. A read waits for that write.
    """

    def __init__(self, settings: DiskSettings, root: Segment, ranking: Ranking) -> None:
        self.folder = Folder(settings)
        self.bytes = 0  # the size of this cache's own files
        self._ranking = ranking
        self._filed: dict[Segment, File] = {}
        self._writes: dict[Segment, Future[None]] = {}  # oldest first
        self._paused_until = 0.0
        self._load(root)
        log.info(
            "The prefix cache in %s has %d segments for this model, in %s.",
            settings.folder,
            len(self._filed),
            format_bytes(self.bytes),
        )
        try:
            self.folder.probe()
        except OSError as error:
            self._pause(error)

    def add(
        self, tips: Iterable[Segment], locked: Collection[Segment], *, last: bool
    ) -> list[Segment]:
        """Queue a write for each segment on the paths to `tips` that has no file.

        Returns the segments whose files were evicted to make room, which are never `locked` ones.
        What a slow or failing disk cannot take now is left out, unless this is the `last` chance.
        """
        backlog = sum(self._filed[segment].size for segment in self._writes)
        paused = time.monotonic() < self._paused_until
        new: dict[Segment, files.Header] = {}
        for segment in (each for tip in tips for each in tip.path() if each.file is None):
            if not last and (paused or backlog > MAX_BACKLOG):
                break
            header = new[segment] = self._header(segment)
            size = files.max_bytes(header, kv_bytes(segment.pages) + kv_bytes(segment.snapshot))
            self._file(
                segment, File(self.folder.file_name(segment.name), size, header.has_snapshot)
            )
            backlog += size
        evicted = self._trim(locked)
        for segment, header in new.items():
            if segment.file:
                assert segment.pages is not None
                self._writes[segment] = self.folder.write(header, segment.pages, segment.snapshot)
        return evicted

    def read(self, segment: Segment, part: files.Part) -> Future[ByLayer]:
        return self.folder.read(segment, part, self._writes.get(segment))

    def remove(self, segment: Segment) -> None:
        if write := self._writes.pop(segment, None):
            write.cancel()
        if file := self._filed.pop(segment, None):
            self.folder.remove(file.name)
            self.bytes -= file.size
            segment.file = None

    def set_aside(self, segment: Segment) -> None:
        """Forget a segment's file without deleting it."""
        self._writes.pop(segment, None)
        if file := self._filed.pop(segment, None):
            self.folder.set_aside(file)
            self.bytes -= file.size
            segment.file = None

    def failed(self) -> list[Segment]:
        """Return the segments whose writes failed since the last call, and forget their files."""
        failed = []
        for segment, write in list(self._writes.items()):
            if not write.done():
                break
            del self._writes[segment]
            if error := write.exception():
                self._pause(error)
                self.remove(segment)
                failed.append(segment)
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

    def _header(self, segment: Segment) -> files.Header:
        assert segment.parent is not None
        return files.Header(
            name=segment.name,
            # A release that knows no salts finds no such parent, and so cannot serve the segment.
            parent=segment.parent.name or segment.salt,
            start=segment.start,
            tokens=segment.tokens,
            layer_keys=self.folder.settings.layer_keys,
            has_snapshot=segment.snapshot is not None,
        )

    def _file(self, segment: Segment, file: File) -> None:
        segment.file = self._filed[segment] = file
        self.bytes += file.size

    def _trim(self, locked: Collection[Segment]) -> list[Segment]:
        """Delete files until the folder is within its budget, foreign ones first.

        Returns the segments that have lost their files.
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
        for segment in self._ranking.order(self._filed):
            if excess <= 0:
                break
            if segment not in locked:
                excess -= self._filed[segment].size
                self.remove(segment)
                evicted.append(segment)
        return evicted

    def _load(self, root: Segment) -> None:
        """Rebuild the tree under `root` from the headers of this model's files."""
        found = list(self.folder.segments())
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
            segment = by_name[header.name] = Segment(
                parent=parent,
                end=parent.end + length,
                tokens=header.tokens,
                name=header.name,
                salt=salt,
            )
            parent.children.append(segment)
            self._file(segment, file)
        for header, _ in found:
            if (tip := by_name.get(header.name)) and not tip.children:
                self._ranking.stamp(tip)
