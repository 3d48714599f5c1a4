"""The prefix cache as the scheduler sees it: where sequences resume, and where they save.

State cannot be rewound, so a sequence can only resume from a snapshot. One is saved:

- at every multiple of `INTERVAL`, which bounds what an edit costs;
- at the last page boundary before a prompt's final token, for a retry and for the next turn;
- where a prompt leaves a cached sequence or another prompt, as after a shared system prompt;
- provisionally, at the last page boundary that a sequence has passed. Each replaces the one before,
  and the last stays: the end of a reply, or as far as a cancelled or preempted sequence had come.

A save is planned with its span, and enters the tree when its step is read, provided that the
sequence's tokens are by then known to be those that it was computed from.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from finback.core.batch import PAGE_TOKENS, Span, pages_for
from finback.core.saved_kv import PageContents, Restore, SavedKV
from finback.engine.cache import tree
from finback.engine.cache.handle import CacheHandle, Residency, page_start
from finback.engine.cache.ranking import INTERVAL
from finback.engine.cache.settings import CacheSettings
from finback.engine.cache.store import Store
from finback.engine.cache.tree import Entry
from finback.engine.pages import PagePool


class PrefixCache:
    """For the engine's thread. `wake` is called from others, when a read from disk has ended."""

    def __init__(self, settings: CacheSettings, pool: PagePool) -> None:
        self.store = Store(settings, pool)
        self.wake: Callable[[], None] = lambda: None
        self.cached_tokens = 0
        self._pool = pool
        self._runs: dict[CacheHandle, Residency] = {}
        self._reader: CacheHandle | None = None  # for whom entries are pinned

    def find(self, cache_handle: CacheHandle) -> Entry | None:
        """Where to resume, or None to wait for a sequence that is about to save a better place.

        It waits only for one that has a slot or a step in flight, so the wait always ends.
        """
        if cache_handle.leader and Residency.will_save(
            *cache_handle.leader
        ):  # spares a search at every step
            return None
        base = tree.resume_point(self.store.root, cache_handle.packed)
        for other, run in self._runs.items():
            shared = cache_handle.shares(other)
            if shared > base.end and run.will_save(shared):
                cache_handle.leader = run, shared
                run.marks.add(shared)
                run.awaited.add(shared)
                return None
            if run.arriving and not run.arriving.keys().isdisjoint(base.path()):
                run.awaited.add(run.fed + 1)  # its first span brings those pages to the pool
                return None
            if other is cache_handle or any(
                base.end < entry.end <= shared for entry in run.pending
            ):
                return None
        return base

    def pages_in_use(self, base: Entry) -> int:
        """Of those that resuming from `base` needs: the ones that running sequences hold anyway."""
        return sum(self._pool.leading_used(entry.pool_pages) for entry in base.path())

    def fetch(self, cache_handle: CacheHandle, base: Entry) -> bool:
        """Whether `admit` can be called now. If not, a read is under way: its own, or another's."""
        if not (lacking := self.store.lacking(base)):
            return True
        if not self.store.reading:
            self._reader = cache_handle
            self.store.fetch(base, lacking, self.wake)
        return False

    def admit(
        self, cache_handle: CacheHandle, base: Entry, waiting: Iterable[CacheHandle]
    ) -> tuple[int, ...]:
        """Returns the pages for all of its tokens. Those up to `base` may be shared."""
        pages, arriving = self._gather_pages(base, pages_for(len(cache_handle.tokens)))
        departure = tree.departure(self.store.root, cache_handle.packed)
        if cache_handle.run is None:
            cache_handle.cached_tokens, cache_handle.departure = base.end, departure
            self.cached_tokens += base.end
        marks = {
            page_start(cache_handle.prompt_tokens - 1),
            *(other.shares(cache_handle) for other in waiting),
        }
        if departure:
            marks.add(page_start(departure.position))

        stamp = base.wanted = self.store.touch(base)
        self.store.ranking.promised[stamp] = len(cache_handle.tokens)
        base.provisional = False
        run = Residency(stamp=stamp, base=base, anchor=base, latest=base, fed=base.end, marks=marks)
        if base.end:
            contents = [PageContents(to, each.pages or {}) for each, to in arriving.items()]
            run.restore, run.arriving = Restore(contents, base.snapshot), arriving
        cache_handle.run = self._runs[cache_handle] = run
        self.stop_waiting(cache_handle)
        return pages

    def stop_waiting(self, cache_handle: CacheHandle) -> None:
        cache_handle.shared, cache_handle.leader = {}, None
        if self._reader is cache_handle:
            self._reader = None
            self.store.unpin()

    def plan(self, cache_handle: CacheHandle, span: Span) -> Span:
        """Add what it restores and saves to a span that is certain to be launched."""
        run = self._runs[cache_handle]
        restore, run.restore, run.fed = run.restore, None, span.end
        while run.arriving:
            self.store.keep_pages(*run.arriving.popitem())
        last = page_start(span.end)
        if last <= span.start or run.anchor.dropped:
            return replace(span, restore=restore) if restore else span

        lasting = {end for end in run.marks if span.start < end <= last}
        lasting.update(range(last - last % INTERVAL, span.start, -INTERVAL))
        saves = []
        for end in sorted(lasting | {last}):
            start = run.anchor.end
            entry = Entry(
                parent=run.anchor, end=end, used=run.stamp, provisional=end not in lasting
            )
            self.store.keep_pages(entry, span.pages[start // PAGE_TOKENS : end // PAGE_TOKENS])
            run.pending.append(entry)
            saves.append((start, end))
            if end in lasting:
                run.anchor = entry
        return replace(span, restore=restore, saves=tuple(saves))

    def settle(self, cache_handle: CacheHandle, saved: Sequence[SavedKV], accepted: int) -> None:
        """Take a span's saves. The first `accepted` tokens of the sequence are what it was fed."""
        run = self._runs[cache_handle]
        for state in saved:
            entry = run.pending.popleft()
            assert entry.parent is not None
            if entry.dropped or entry.parent.dropped or entry.end > accepted:
                self.store.drop(entry)
                if run.anchor is entry and entry.end > accepted:  # it may yet get there
                    run.anchor = entry.parent
                continue
            self.store.add(entry, tree.pack(cache_handle.tokens[entry.start : entry.end]), state)
            if entry.end in run.marks:
                entry.wanted = entry.used
            if run.latest.provisional:
                self.store.drop(run.latest)
            run.latest = entry
            if not entry.provisional:
                self.store.persist([entry])
        self._finish(cache_handle, run)

    def release(self, cache_handle: CacheHandle) -> None:
        """The sequence has left its slot. Its steps in flight must still be settled."""
        run = self._runs[cache_handle]
        run.running, run.restore, run.arriving = False, None, {}
        self._finish(cache_handle, run)

    def trust(self, cache_handle: CacheHandle) -> None:
        """A token has been drawn for it, and that step is settled."""
        assert cache_handle.run is not None
        entry = cache_handle.run.latest
        while entry.parent and not entry.sound:
            entry.sound, entry = True, entry.parent

    def distrust(self, cache_handle: CacheHandle) -> None:
        """Its logits were not finite.

        The fault may lie in what it saved, in the snapshot that it resumed from, or further back,
        in a part of a cancelled prompt that no logits have been seen from.
        """
        assert cache_handle.run is not None
        run = cache_handle.run
        for entry in [run.base, *run.latest.path(), *run.pending]:
            if entry.parent and (entry.end >= run.base.end or not entry.sound):
                self.store.drop(entry)

    def start_over(self) -> None:
        """The pool's contents are lost, with all steps in flight. No sequence has a slot."""
        for cache_handle, run in list(self._runs.items()):
            while run.pending:
                self.store.drop(run.pending.pop())
            self._finish(cache_handle, run)
        self.store.forget_pool()

    def close(self) -> None:
        """Once no sequence has a slot. Waits until all that belongs on disk is there."""
        self.start_over()
        self.store.close()

    def _gather_pages(
        self, base: Entry, count: int
    ) -> tuple[tuple[int, ...], dict[Entry, tuple[int, ...]]]:
        """`count` pages that open with those of `base`, and which must be restored to do so."""
        path = base.path()
        shared = [page for entry in path for page in entry.pool_pages]
        self._pool.share(shared)  # first, so that none of them is reclaimed
        self.store.reclaim(count - len(shared))
        arriving = {
            entry: self._pool.take((entry.end - entry.start) // PAGE_TOKENS)
            for entry in path
            if not entry.pool_pages
        }
        pages = tuple(page for entry in path for page in entry.pool_pages or arriving[entry])
        return pages + self._pool.take(count - len(pages)), arriving

    def _finish(self, cache_handle: CacheHandle, run: Residency) -> None:
        if not (run.running or run.pending):
            del self._runs[cache_handle], self.store.ranking.promised[run.stamp]
            tip = self._without_twin(run.latest)
            if not tip.dropped:
                tip.provisional = False
                stamp = self.store.touch(tip)
                for entry in tip.path():
                    if entry is run.base or entry.end in run.marks:
                        entry.wanted = stamp
                self.store.persist([tip])
        self.store.trim()

    def _without_twin(self, entry: Entry) -> Entry:
        """A retry often ends as an earlier request did, and then needs no entry of its own."""
        if entry.provisional and entry.parent and not entry.dropped:
            for other in entry.parent.children:
                if other.tokens == entry.tokens and other.resumable and not other.provisional:
                    self.store.drop(entry)
                    return other
        return entry
