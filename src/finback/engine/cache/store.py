"""Where each segment's copies are: in the page pool, in host memory and on disk.

A step hands over a segment's pages and snapshot in host memory, and the pool's pages stay as they
are. So no tier has to copy anything in order to make room: it only lets go. A segment is dropped,
with all that follow it, when it is in neither host memory nor a file.
"""

import secrets
from collections.abc import Callable, Iterable
from concurrent.futures import Future

from finback.core.saved_kv import ByLayer, SavedKV
from finback.engine.cache.disk import Disk
from finback.engine.cache.files import Part, is_lost
from finback.engine.cache.ranking import SLACK, Ranking
from finback.engine.cache.settings import CacheSettings
from finback.engine.cache.tree import Segment, kv_bytes
from finback.engine.pages import PagePool


class Store:
    """The prefix cache's storage: the tree of segments, its three tiers and eviction from each."""

    def __init__(self, settings: CacheSettings, pool: PagePool) -> None:
        self.root = Segment()
        self.ranking = Ranking()
        self.host_bytes = 0
        self._budget = settings.host_bytes
        self._pool = pool
        self._pooled: dict[Segment, None] = {}  # an ordered set, so that eviction is repeatable
        self._hosted: dict[Segment, int] = {}  # each segment's bytes in host memory
        self._reads: dict[tuple[Segment, Part], Future[ByLayer]] = {}
        self._locked: set[Segment] = set()  # the prefix that a request is waiting to resume from
        self._disk = Disk(settings.disk, self.root, self.ranking) if settings.disk else None
        self.persist([])  # the budget may be smaller than the last process's

    @property
    def disk_bytes(self) -> int:
        return self._disk.bytes if self._disk else 0

    def add(self, segment: Segment, tokens: bytes, saved: SavedKV) -> None:
        """Put a committed segment in the tree, with its saved KV cache in host memory."""
        assert segment.parent is not None
        segment.name, segment.tokens = secrets.token_hex(16), tokens
        segment.parent.children.append(segment)
        self._host(segment, saved.pages, saved.snapshot)

    def drop(self, segment: Segment, *, keep_files: bool = False) -> None:
        """Remove a segment from every tier, with all its descendants.

        Ancestors go too if they have no snapshot and no other child, since nothing could use them.
        With `keep_files`, their files stay for the next process.
        """
        if segment.dropped:
            return
        while (parent := segment.parent) and parent.parent and not parent.resumable:
            if parent.children != [segment]:
                break
            segment = parent
        if segment.parent and segment in segment.parent.children:
            segment.parent.children.remove(segment)
        for each in segment.subtree():
            each.dropped, each.children = True, []
            self._unpool(each)
            self._host(each, None, None)
            if self._disk and keep_files:
                self._disk.set_aside(each)
            elif self._disk:
                self._disk.remove(each)

    # The pool

    def keep_pages(self, segment: Segment, pages: tuple[int, ...]) -> None:
        """Keep `pages` in the pool for a segment. A planned step must leave its bytes in them."""
        if not (segment.dropped or segment.pool_pages):
            self._pool.keep(pages)
            segment.pool_pages, self._pooled[segment] = pages, None

    def allocate(self, count: int) -> tuple[int, ...]:
        """Take `count` pages from the pool, after evicting idle ones if too few are free."""
        self.reclaim(count)
        return self._pool.take(count)

    def reclaim(self, count: int) -> None:
        """Give up idle pages until `count` are free, if there are enough."""
        if self._pool.free >= count:
            return
        for segment in self.ranking.order(self._pooled):
            # Whoever uses one of its pages uses those before it too.
            if not self._pool.is_used(segment.pool_pages[-1]):
                self._unpool(segment)
                if self._pool.free >= count + self._pool.size // SLACK:
                    return

    def forget_pool(self) -> None:
        """Give up every segment's pages in the pool. The copies in other tiers stay."""
        for segment in list(self._pooled):
            self._unpool(segment)

    def _unpool(self, segment: Segment) -> None:
        self._pool.give_up(segment.pool_pages)
        self._pooled.pop(segment, None)
        segment.pool_pages = ()

    # Host memory

    def set_budget(self, host_bytes: int) -> None:
        """Change the budget of host memory, and evict down to it."""
        self._budget = host_bytes
        self.trim()

    def trim(self) -> None:
        """Evict from host memory down to its budget, spilling to disk if there is one."""
        if self.host_bytes <= self._budget:
            return
        for segment, snapshot_only in self.ranking.order_with_thinning(self._hosted):
            if self.host_bytes <= self._budget - self._budget // SLACK:
                return
            if segment.dropped or segment in self._locked:
                continue
            if snapshot_only:
                self._host(segment, segment.pages, None)
                continue
            if segment.file is None:
                self.persist([segment])
            self._host(segment, None, None)
            self._drop_unheld([segment])

    def _host(self, segment: Segment, pages: ByLayer | None, snapshot: ByLayer | None) -> None:
        """Replace a segment's copy in host memory, and account for its bytes."""
        self.host_bytes -= self._hosted.pop(segment, 0)
        segment.pages, segment.snapshot = pages, snapshot
        if pages is not None or snapshot is not None:
            self._hosted[segment] = kv_bytes(pages) + kv_bytes(snapshot)
            self.host_bytes += self._hosted[segment]

    def _drop_unheld(self, segments: Iterable[Segment]) -> None:
        """Drop those of `segments` whose pages are in neither host memory nor a file."""
        for segment in segments:
            if segment.pages is None and segment.file is None:
                self.drop(segment)

    # The disk

    def persist(self, tips: Iterable[Segment], *, last: bool = False) -> None:
        """Queue writes for `tips` and their ancestors, if there is a disk tier. See `Disk.add`."""
        if self._disk:
            self._drop_unheld(self._disk.add(tips, self._locked, last=last))

    def touch(self, tip: Segment) -> int:
        """Count `tip` and its ancestors as used now. Returns their new stamp."""
        if self._disk and tip.file:
            self._disk.folder.touch(tip.file.name)
        return self.ranking.stamp(tip)

    @property
    def reading(self) -> bool:
        return bool(self._reads)

    def missing(self, tip: Segment) -> list[tuple[Segment, Part]]:
        """List the parts that must be read from disk before a sequence can resume from `tip`."""
        path = tip.path()
        missing: list[tuple[Segment, Part]] = [
            (each, "pages") for each in path if each.pages is None and not each.pool_pages
        ]
        if path and tip.snapshot is None:
            missing.append((tip, "snapshot"))
        return missing

    def fetch(
        self, tip: Segment, missing: Iterable[tuple[Segment, Part]], on_read: Callable[[], None]
    ) -> None:
        """Start reading the `missing` parts, and lock the path to `tip` against eviction.

        No other read may be under way. `on_read` is called as each read ends, on any thread.
        """
        assert self._disk is not None
        self._locked = set(tip.path())
        self._reads = {each: self._disk.read(*each) for each in missing}
        for read in self._reads.values():
            read.add_done_callback(lambda _: on_read())

    def unlock(self) -> None:
        """Cancel the reads that `fetch` started, and let their segments be evicted again."""
        for read in self._reads.values():
            read.cancel()
        self._reads, self._locked = {}, set()

    def poll(self) -> None:
        """Take in what the disk's threads have finished."""
        if not self._disk:
            return
        self._drop_unheld(self._disk.failed())
        for segment, part in [each for each, read in self._reads.items() if read.done()]:
            read = self._reads.pop((segment, part))
            if segment.dropped:
                continue
            if error := read.exception():
                self._disk.folder.report(self._disk.folder.file_name(segment.name), error)
                self.drop(segment, keep_files=not is_lost(error))
            elif part == "pages":
                self._host(segment, read.result(), segment.snapshot)
            else:
                self._host(segment, segment.pages, read.result())

    def close(self) -> None:
        """Write what has no file yet, and free the host tier."""
        self.unlock()
        if self._disk:
            self.poll()
            self.persist([segment for segment in self._hosted if segment.file is None], last=True)
            self._disk.close()
        for segment in list(self._hosted):
            self._host(segment, None, None)
