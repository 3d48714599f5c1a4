"""The prefix cache as the scheduler sees it: where sequences resume, and where they save.

The sliding windows and the compressors' tails are overwritten as a sequence grows, so pages alone
do not let it resume: it also needs a snapshot of those at that position. One is saved:

- at every multiple of `INTERVAL`, which bounds what an edit costs;
- at the last page boundary before a prompt's final token, for a retry and for the next chat turn;
- where a prompt leaves a cached sequence or another prompt, as after a shared system prompt;
- provisionally, at the last page boundary that a sequence has passed. Each replaces the one before,
  and the last stays: the end of a reply, or as far as a cancelled or preempted sequence had come.

Where a prompt skips V4.1's decoder, a snapshot costs a run of that on the tokens before it. So the
regular ones are then much further apart, and the provisional ones wait until the decoder has run.

A save is planned with its span, and enters the tree when its step is read, provided that the
sequence's tokens are by then known to be those that it was computed from.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from finback.core.batch import PAGE_TOKENS, Span, SpanResult, page_start, pages_for
from finback.core.saved_kv import PageContents, Restore, SavedKV
from finback.engine.cache import tree
from finback.engine.cache.handle import CacheHandle, Tenancy
from finback.engine.cache.ranking import INTERVAL
from finback.engine.cache.settings import CacheSettings
from finback.engine.cache.store import Store
from finback.engine.cache.tree import Segment
from finback.engine.pages import PagePool

LEADS_APART = 12  # the regular snapshots are at least so many runs of the decoder apart


@dataclass(frozen=True, kw_only=True)
class CacheStats:
    """What the prefix cache holds, and how many prompt tokens it has served."""

    idle_pages: int
    host_bytes: int
    disk_bytes: int
    cached_tokens: int


class PrefixCache:
    """The engine's one interface to cached prefixes, and the source of all KV cache pages.

    The scheduler calls `find`, `fetch` and `admit` to start a sequence, `allocate` as it grows,
    `plan` for each of its spans and `release` when it leaves its slot. The step loop calls `commit`
    with each span's result.

    Only `stats` may be called off the engine's thread. `on_disk_read` is called, on any
    thread, whenever a read that `fetch` started has ended.
    """

    def __init__(
        self,
        settings: CacheSettings,
        pool: PagePool,
        on_disk_read: Callable[[], None],
        decoder_lead: int = 0,
    ) -> None:
        self._decoder_lead = decoder_lead
        self._interval = INTERVAL  # of the snapshots that are worth running the decoder for
        while self._interval < LEADS_APART * decoder_lead:
            self._interval *= 2
        self._store = Store(settings, pool)
        self._on_disk_read = on_disk_read
        self._cached_tokens = 0
        self._pool = pool
        self._tenancies: dict[CacheHandle, Tenancy] = {}
        self._reader: CacheHandle | None = None  # the sequence whose prefix is locked for a read

    def stats(self) -> CacheStats:
        return CacheStats(
            idle_pages=self._pool.idle,
            host_bytes=self._store.host_bytes,
            disk_bytes=self._store.disk_bytes,
            cached_tokens=self._cached_tokens,
        )

    def allocate(self, count: int) -> tuple[int, ...]:
        """Take `count` pages for a sequence to write, evicting idle pages if too few are free.

        The caller must have checked that the pool has so many available.
        """
        return self._store.allocate(count)

    def poll(self) -> None:
        """Take in the disk reads and failed writes that have ended. Call it before admissions."""
        self._store.poll()

    def trim(self) -> None:
        """Evict from host memory down to its budget.

        Call it after admissions, so that what was just read from disk is used before it can go.
        """
        self._store.trim()

    def set_budget(self, host_bytes: int) -> None:
        """Change the budget of host memory, and evict down to it."""
        self._store.set_budget(host_bytes)

    def find(self, cache_handle: CacheHandle | None) -> Segment | None:
        """Match the longest cached prefix, and return the segment to resume from.

        That is the root, whose `end` is 0, after a miss or for a sequence without a handle. None
        means to wait for a sequence that is about to save or restore a prefix of this one. That
        sequence has a slot or a step in flight, so the wait always ends.
        """
        if cache_handle is None:
            return self._store.root
        if cache_handle.waits_for:  # checking it first spares a search of the tree at every step
            saver, position = cache_handle.waits_for
            if saver.will_save(position):
                return None
        base = tree.resume_point(self._store.root, cache_handle.packed, cache_handle.salt)
        for other, tenancy in self._tenancies.items():
            shared = cache_handle.shared_prefix(other)
            if shared > base.end and tenancy.will_save(shared):
                cache_handle.waits_for = tenancy, shared
                tenancy.save_at.add(shared)
                tenancy.awaited.add(shared)
                return None
            if tenancy.arriving and not tenancy.arriving.keys().isdisjoint(base.path()):
                # The other sequence's first span brings those pages into the pool.
                tenancy.awaited.add(tenancy.num_computed + 1)
                return None
            in_flight = any(base.end < segment.end <= shared for segment in tenancy.pending)
            if other is cache_handle or in_flight:
                return None
        return base

    def pages_in_use(self, base: Segment) -> int:
        """Count the pages up to `base` that running sequences hold, which cost nothing to share."""
        return sum(self._pool.leading_used(segment.pool_pages) for segment in base.path())

    def fetch(self, cache_handle: CacheHandle, base: Segment) -> bool:
        """Return whether the prefix up to `base` is in memory, so that `admit` can be called.

        If it is not, this starts reading it from disk, unless a read is already under way.
        """
        missing = self._store.missing(base)
        if not missing:
            return True
        if not self._store.reading:
            self._reader = cache_handle
            self._store.fetch(base, missing, self._on_disk_read)
        return False

    def admit(
        self, cache_handle: CacheHandle, base: Segment, waiting: Iterable[CacheHandle]
    ) -> tuple[int, ...]:
        """Start a sequence's tenancy at `base`, and return the pages for all of its tokens.

        The pages up to `base` may be shared with other sequences. The sequence will save a snapshot
        where it parts from each of the `waiting` ones.
        """
        pages, arriving = self._gather_pages(base, pages_for(len(cache_handle.tokens)))
        divergence = tree.find_divergence(self._store.root, cache_handle.packed, cache_handle.salt)
        if cache_handle.tenancy is None:
            cache_handle.cached_tokens, cache_handle.divergence = base.end, divergence
            self._cached_tokens += base.end
        save_at = {
            page_start(cache_handle.prompt_tokens - 1),
            *(other.shared_prefix(cache_handle) for other in waiting),
        }
        if divergence:
            save_at.add(page_start(divergence.position))

        stamp = base.wanted = self._store.touch(base)
        self._store.ranking.promised[stamp] = len(cache_handle.tokens)
        base.provisional = False
        tenancy = Tenancy(
            stamp=stamp,
            base=base,
            next_parent=base,
            latest=base,
            num_computed=base.end,
            save_at=save_at,
        )
        if base.end:
            contents = [PageContents(to, each.pages or {}) for each, to in arriving.items()]
            tenancy.restore, tenancy.arriving = Restore(contents, base.snapshot), arriving
        cache_handle.tenancy = self._tenancies[cache_handle] = tenancy
        self.stop_waiting(cache_handle)
        return pages

    def stop_waiting(self, cache_handle: CacheHandle) -> None:
        """Forget what a sequence was waiting for, and cancel its reads from disk."""
        cache_handle.shared, cache_handle.waits_for = {}, None
        if self._reader is cache_handle:
            self._reader = None
            self._store.unlock()

    def next_snapshot(self, cache_handle: CacheHandle, position: int) -> int:
        """The first position after this one at which a running sequence must be able to save."""
        regular = position - position % self._interval + self._interval
        save_at = self._tenancies[cache_handle].save_at
        return min([regular, *(end for end in save_at if end > position)])

    def plan(self, cache_handle: CacheHandle, span: Span) -> Span:
        """Return `span` with its restore and its saves added. The span must then be launched."""
        tenancy = self._tenancies[cache_handle]
        restore, tenancy.restore = tenancy.restore, None
        tenancy.num_computed = span.end
        while tenancy.arriving:
            self._store.keep_pages(*tenancy.arriving.popitem())
        if span.skips_decoder:
            tenancy.exact_from = span.end + self._decoder_lead
        after, last = max(span.start, tenancy.exact_from - 1), page_start(span.end)
        if last <= after or tenancy.next_parent.dropped:
            return replace(span, restore=restore) if restore else span

        lasting = {end for end in tenancy.save_at if after < end <= last}
        lasting.update(range(last - last % INTERVAL, after, -INTERVAL))
        saves = []
        for end in sorted(lasting | {last}):
            start = tenancy.next_parent.end
            segment = Segment(
                parent=tenancy.next_parent,
                end=end,
                salt=cache_handle.salt,
                used=tenancy.stamp,
                provisional=end not in lasting,
            )
            self._store.keep_pages(segment, span.pages[start // PAGE_TOKENS : end // PAGE_TOKENS])
            tenancy.pending.append(segment)
            saves.append((start, end))
            if end in lasting:
                tenancy.next_parent = segment
        return replace(span, restore=restore, saves=tuple(saves))

    def commit(
        self, cache_handle: CacheHandle, span: Span, result: SpanResult, accepted: int
    ) -> None:
        """Take in the result of a span that `plan` returned, in the order of their launches.

        `accepted` is how many of the sequence's tokens are known to be those that the steps
        computed on. A save that ends beyond them is dropped, since it may hold rejected drafts.
        """
        if not result.finite:
            self._invalidate(cache_handle)
        if span.saves:
            self._add_saves(cache_handle, result.saved, accepted)
        if result.tokens:
            self._validate(cache_handle)

    def release(self, cache_handle: CacheHandle) -> None:
        """Note that a sequence has left its slot. Its spans in flight must still be committed."""
        tenancy = self._tenancies[cache_handle]
        tenancy.running, tenancy.restore, tenancy.arriving = False, None, {}
        self._finish(cache_handle, tenancy)

    def start_over(self) -> None:
        """Forget the pool's contents and the saves in flight. No sequence may have a slot."""
        for cache_handle, tenancy in list(self._tenancies.items()):
            while tenancy.pending:
                self._store.drop(tenancy.pending.pop())
            self._finish(cache_handle, tenancy)
        self._store.forget_pool()

    def close(self) -> None:
        """Wait until all that belongs on disk is there. No sequence may have a slot."""
        self.start_over()
        self._store.close()

    def _add_saves(
        self, cache_handle: CacheHandle, saves: Sequence[SavedKV], accepted: int
    ) -> None:
        """Fill the oldest pending segments with `saves`, and put the valid ones in the tree."""
        tenancy = self._tenancies[cache_handle]
        for saved in saves:
            segment = tenancy.pending.popleft()
            assert segment.parent is not None
            if segment.dropped or segment.parent.dropped or segment.end > accepted:
                self._store.drop(segment)
                if tenancy.next_parent is segment and segment.end > accepted:
                    tenancy.next_parent = segment.parent  # a later span saves it
                continue
            self._store.add(
                segment, tree.pack(cache_handle.tokens[segment.start : segment.end]), saved
            )
            if segment.end in tenancy.save_at:
                segment.wanted = segment.used
            if tenancy.latest.provisional:
                self._store.drop(tenancy.latest)
            tenancy.latest = segment
            if not segment.provisional:
                self._store.persist([segment])
        self._finish(cache_handle, tenancy)

    def _validate(self, cache_handle: CacheHandle) -> None:
        """Mark the segments behind a sequence as good, since they have led to finite logits."""
        assert cache_handle.tenancy is not None
        segment = cache_handle.tenancy.latest
        while segment.parent and not segment.validated:
            segment.validated = True
            segment = segment.parent

    def _invalidate(self, cache_handle: CacheHandle) -> None:
        """Drop the segments that may be why a sequence's logits were not finite.

        The fault may lie in what it saved, in the snapshot that it resumed from, or further back,
        in a part of a cancelled prompt that no logits have been seen from.
        """
        assert cache_handle.tenancy is not None
        tenancy = cache_handle.tenancy
        for segment in [tenancy.base, *tenancy.latest.path(), *tenancy.pending]:
            if segment.parent and (segment.end >= tenancy.base.end or not segment.validated):
                self._store.drop(segment)

    def _gather_pages(
        self, base: Segment, count: int
    ) -> tuple[tuple[int, ...], dict[Segment, tuple[int, ...]]]:
        """Collect `count` pages for a sequence, the first of which hold the prefix up to `base`.

        Also returns the new pages of each segment that is not in the pool and must be restored.
        """
        path = base.path()
        shared = [page for segment in path for page in segment.pool_pages]
        self._pool.share(shared)  # first, so that none of them is reclaimed
        fresh = iter(self.allocate(count - len(shared)))
        arriving = {
            segment: tuple(islice(fresh, (segment.end - segment.start) // PAGE_TOKENS))
            for segment in path
            if not segment.pool_pages
        }
        prefix = tuple(page for segment in path for page in segment.pool_pages or arriving[segment])
        return prefix + tuple(fresh), arriving

    def _finish(self, cache_handle: CacheHandle, tenancy: Tenancy) -> None:
        """End a tenancy if it has no slot and no save in flight, and keep its last segment."""
        if not (tenancy.running or tenancy.pending):
            del self._tenancies[cache_handle]
            del self._store.ranking.promised[tenancy.stamp]
            tip = self._without_duplicate(tenancy.latest)
            if not tip.dropped:
                tip.provisional = False
                stamp = self._store.touch(tip)
                for segment in tip.path():
                    if segment is tenancy.base or segment.end in tenancy.save_at:
                        segment.wanted = stamp
                self._store.persist([tip])
        self._store.trim()

    def _without_duplicate(self, segment: Segment) -> Segment:
        """Drop a provisional `segment` for an equal sibling, and return the one that stays.

        A retry often ends as an earlier request did, and then needs no segment of its own.
        """
        if segment.provisional and segment.parent and not segment.dropped:
            for other in segment.parent.children_for(segment.salt):
                if other.tokens == segment.tokens and other.resumable and not other.provisional:
                    self._store.drop(segment)
                    return other
        return segment
