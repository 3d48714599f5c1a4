"""Admission and preemption: which sequences have a slot and KV cache pages.

Sequences are admitted in the order of the `WaitingQueue`. One is passed over only while it waits
for another to compute a prefix that they share, or for the disk. In the second case a slot and its
pages are left for it.

A sequence is preempted when pages run out, or when its group holds more than its fair part of the
slots while another waits. It later resumes from the prefix cache.

Every step starts after the decode steps that were launched before it, so a slot and its pages are
handed on as soon as their owner's last decode has been planned. But decode steps overtake prompt
steps, so nothing is handed on while a prompt step of its owner is unread. That covers the prefix
cache's pages too: a prompt step touches only pages that its sequences hold, so none of them is
idle, and whoever shares a page that it restores runs a later prompt step before any decode.
"""

from collections import Counter
from collections.abc import Hashable, Iterable
from itertools import islice

from finback.core.batch import pages_for
from finback.engine.cache.prefix import PrefixCache
from finback.engine.cache.tree import Segment
from finback.engine.pages import PagePool
from finback.engine.sequence import Sequence
from finback.engine.waiting import WaitingQueue

# An admitted sequence saves its common prefix with at most so many waiting prompts.
MAX_COMPARED = 64


class SlotAdmission:
    """The owner of the slots, which moves sequences between waiting and running."""

    def __init__(self, slots: int, pool: PagePool, cache: PrefixCache) -> None:
        self.waiting = WaitingQueue()
        self.running: list[Sequence] = []  # oldest first
        self.free_slots = list(reversed(range(slots)))
        self.preemptions = 0
        self._pool = pool
        self._cache = cache
        self._held: Counter[Hashable] = Counter()  # each group's running sequences
        # The slot and pages of each sequence that has stopped running with a prompt step unread.
        self._leaving: dict[Sequence, tuple[int, tuple[int, ...]]] = {}

    def update(self) -> None:
        """Give each decode the page for its next token, and then admit all who fit."""
        self._cache.poll()
        for sequence in [each for each in self.running if each.needs_page]:
            self._grow(sequence)
        while self._admit_or_make_room():
            pass
        self._cache.trim()

    def remove(self, sequence: Sequence) -> None:
        """Take out a sequence, whether it is waiting, running or already released."""
        if sequence.slot is not None:
            self.release(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)
            if sequence.cache_handle:
                self._cache.stop_waiting(sequence.cache_handle)

    def release(self, sequence: Sequence) -> None:
        """Stop running a sequence, and hand on its slot and pages as soon as that is safe."""
        assert sequence.slot is not None
        self.running.remove(sequence)
        self._held -= Counter([sequence.group_key])
        self._leaving[sequence] = sequence.slot, sequence.pages
        sequence.slot, sequence.pages = None, ()
        self.hand_on(sequence)
        if sequence.cache_handle:
            self._cache.release(sequence.cache_handle)

    def hand_on(self, sequence: Sequence) -> None:
        """Free what a released sequence held, unless a prompt step may still use it."""
        if sequence in self._leaving and not sequence.progress.in_prompt_step:
            slot, pages = self._leaving.pop(sequence)
            self.free_slots.append(slot)
            self._pool.release(pages)

    def start_over(self, sequences: Iterable[Sequence]) -> None:
        """Queue `sequences`, which are all the unfinished ones, after the KV cache has been lost.

        No step may be in flight.
        """
        while self.running:
            self.release(self.running[-1])
        for sequence in list(self._leaving):
            sequence.progress.lose()
            self.hand_on(sequence)
        self._cache.start_over()
        self.waiting = WaitingQueue()
        for sequence in sequences:
            sequence.progress.lose()
            self.waiting.add(sequence)

    def _grow(self, sequence: Sequence) -> None:
        """Give a sequence one more page, at the cost of those with the weakest claim.

        The pool holds the longest sequence, so the strongest always gets its page. Nobody is
        preempted while pages are about to be handed on: the sequence waits for those instead.
        """
        while sequence.slot is not None and not (self._pool.available or self._leaving):
            self._preempt(self._weakest(self.running))
        if sequence.slot is not None and self._pool.available:
            sequence.pages += self._cache.allocate(1)

    def _weakest(self, sequences: list[Sequence]) -> Sequence:
        """Choose whom to preempt: the last in priority, of the largest group, and the youngest."""
        return max(
            reversed(sequences), key=lambda each: (each.precedence, self._held[each.group_key])
        )

    def _preempt(self, sequence: Sequence) -> None:
        self.release(sequence)
        self.waiting.add(sequence, first=True)
        self.preemptions += 1

    def _admit_or_make_room(self) -> bool:
        """Admit one waiting sequence, or preempt one for it. Returns whether either happened."""
        # A spare page for each running sequence keeps a newcomer from being preempted at once.
        slots, room = len(self.free_slots), self._pool.available - len(self.running)
        for sequence in self.waiting.in_order(self._held):
            if sequence.progress.unread:  # just preempted, and its last tokens are yet to come
                return False
            if not (slots or self._owing(sequence)):
                return False
            base = self._cache.find(sequence.cache_handle)
            if base is None:
                continue
            needed = pages_for(len(sequence.tokens)) - self._cache.pages_in_use(base)
            if not slots or needed > room:
                owing = self._owing(sequence)
                if owing:
                    self._preempt(self._weakest(owing))
                return bool(owing)
            if not sequence.cache_handle or self._cache.fetch(sequence.cache_handle, base):
                self._admit(sequence, base)
                return True
            # It waits for the disk, and those that pass it must leave it a slot and its pages.
            slots -= 1
            room -= needed + 1
        return False

    def _owing(self, newcomer: Sequence) -> list[Sequence]:
        """List the running sequences of which one should give its slot to `newcomer`.

        Their groups would still hold as many slots as the newcomer's, so none is taken back again.
        """
        if self._leaving:
            return []
        fair = self._held[newcomer.group_key] + 1
        return [
            each
            for each in self.running
            if self._held[each.group_key] > fair
            and (newcomer.overdue or each.priority >= newcomer.priority)
            and not each.overdue
        ]

    def _admit(self, sequence: Sequence, base: Segment) -> None:
        self.waiting.take(sequence)
        if sequence.cache_handle:
            next_up = islice(self.waiting.in_order(self._held), MAX_COMPARED)
            others = (each.cache_handle for each in next_up if each.cache_handle)
            sequence.pages = self._cache.admit(sequence.cache_handle, base, others)
        else:
            sequence.pages = self._cache.allocate(pages_for(len(sequence.tokens)))
        sequence.progress.admit(base.end)
        sequence.slot = self.free_slots.pop()
        self.running.append(sequence)
        self._held[sequence.group_key] += 1
