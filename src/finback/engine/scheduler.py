"""The scheduler: continuous batching with chunked prefill, in plain integers and no tensors.

Continuous batching: every step is planned afresh, so a sequence joins the batch as soon as it has
a slot and KV cache pages, and leaves it when it ends. When pages run out, the youngest sequence is
preempted, and later resumes from the prefix cache.

Chunked prefill: a step holds at most `Capacity.chunk` tokens, so a long prompt is cut into chunks
that run beside other sequences' decodes. Decodes come first, then prompts shorter than the oldest,
then the rest in order: so a long prompt holds up nobody for long.

Requests are admitted in order of arrival. One is passed over only while it waits for another to
compute a prefix that they share, or for the disk. In the second case a slot and its pages are left
for it.

A step is planned before the last one's tokens are read (see `loop.py`), so the plan counts tokens
that are still in flight. Steps run in order, so a slot or a page can be handed on as soon as its
owner's last step has been planned.

In a pipeline-parallel placement, a decode must leave the last device before its successor can
enter the first. So the decoding sequences form one micro-batch for each device, and each device
works on another. A prompt's chunks do not wait for each other, and go into every step.

Drafts go only into steps with no prefill, so they never change how a prompt is cut into chunks.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import islice

from finback.core.batch import LAST_SAMPLED, PAGE_TOKENS, Scoring, Span, pages_for
from finback.core.placement import Capacity
from finback.engine.cache.prefix import PrefixCache
from finback.engine.cache.settings import CacheSettings
from finback.engine.pages import PagePool
from finback.engine.sequence import Sequence
from finback.engine.speculation.controller import DraftController, DraftPlan

# An admitted sequence saves its common prefix with at most so many waiting prompts.
MAX_COMPARED = 64


class Scheduler:
    """Chooses the spans of each step, and owns the slots, the page pool and the prefix cache.

    `devices` is how many steps can run at once. `on_disk_read` is called from another thread when a
    read from the disk cache has ended, after which `schedule` may find new work.
    """

    def __init__(
        self,
        capacity: Capacity,
        devices: int = 1,
        cache: CacheSettings | None = None,
        on_disk_read: Callable[[], None] = lambda: None,
    ) -> None:
        self.pool = PagePool(capacity.pages)
        # Without settings no sequence has a cache handle, so the cache only allocates pages.
        self.cache = PrefixCache(cache or CacheSettings(host_bytes=0), self.pool, on_disk_read)
        self.controller = DraftController(capacity.chunk)
        self.devices = devices
        self.preemptions = 0
        self._steps = 0
        self._chunk = capacity.chunk
        self._free_slots = list(reversed(range(capacity.slots)))
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []  # oldest first

    @property
    def free_slots(self) -> int:
        return len(self._free_slots)

    @property
    def free_pages(self) -> int:
        """The number of pages that can be allocated, with those that the cache would give up."""
        return self.pool.available

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def add(self, sequence: Sequence) -> None:
        self._waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Plan nothing more for a sequence, whether it is waiting, running or already released."""
        if sequence.slot is not None:
            self._release(sequence)
        elif sequence in self._waiting:
            self._waiting.remove(sequence)
            if sequence.cache_handle:
                self.cache.stop_waiting(sequence.cache_handle)

    def start_over(self, sequences: Iterable[Sequence]) -> None:
        """Queue `sequences`, which are all the unfinished ones, after the KV cache has been lost.

        No step may be in flight.
        """
        while self._running:
            self._release(self._running[-1])
        self.cache.start_over()
        self._waiting = deque(sequences)
        for sequence in self._waiting:
            sequence.unread, sequence.verifying = 0, False

    def schedule(self) -> dict[Sequence, Span]:
        """Plan the next step, which the caller must launch.

        The plan is empty when there is nothing to do, or when a step in flight must be read first.
        """
        self.cache.poll()
        self._grow_or_preempt()
        while self._free_slots and self._admit():
            pass
        self.cache.trim()
        self._steps += 1
        step: dict[Sequence, Span] = {}
        token_budget = self._chunk
        claims = self._claims(self._due())
        draft_plan: DraftPlan | None = DraftPlan()
        if all(each.backlog == 1 for each, _ in claims):
            draft_plan = self.controller.plan([each for each, _ in claims])
        if draft_plan is None:
            return step
        for sequence, max_tokens in claims:
            if token_budget and not sequence.verifying:
                sequence.last_step = self._steps
                span = self._advance(sequence, min(token_budget, max_tokens))
                span = self._speculate(sequence, span, draft_plan)
                if sequence.cache_handle:
                    span = self.cache.plan(sequence.cache_handle, span)
                step[sequence] = span
                token_budget -= len(span.tokens)
        for sequence in step:
            all_sampled = sequence.sampling is not None and sequence.length == sequence.limit
            if all_sampled or sequence.num_computed == sequence.limit:
                self._release(sequence)
        return step

    def _claims(self, due: list[Sequence]) -> list[tuple[Sequence, int]]:
        """Order the sequences for the step's token budget, each with the most that it may take.

        The shortest prompts may overtake the oldest with half of the budget.
        """
        claims = [(each, 1) for each in due if each.backlog == 1]
        prompts = [each for each in due if each.backlog > 1]
        room = self._chunk // 2
        for sequence in sorted(prompts, key=lambda each: each.tokens_awaited):
            if not room or sequence is prompts[0]:
                break
            prompts.remove(sequence)
            num_tokens = min(sequence.backlog, room)
            claims.append((sequence, num_tokens))
            room -= num_tokens
        return claims + [(each, self._chunk) for each in prompts]

    def _due(self) -> list[Sequence]:
        """The sequences that may run in this step, oldest first.

        They are all those in prefill, and the micro-batch of decodes that have waited longest.
        While a solitary sequence runs, it is the only one.
        """
        suspects = [each for each in self._running if each.solitary]
        active = suspects[:1] if suspects else self._running
        decoding = [each for each in active if each.backlog == 1]
        decoding.sort(key=lambda each: each.last_step)
        resting = set(decoding[math.ceil(len(decoding) / self.devices) :])
        return [each for each in active if each not in resting and each.unread < each.max_unread]

    def _grow_or_preempt(self) -> None:
        """Give each running sequence room for its next token, at the cost of the youngest.

        The pool holds the longest sequence, so the oldest always gets its page.
        """
        for sequence in self._running:  # preemption shortens the list from its far end
            if sequence.length > len(sequence.pages) * PAGE_TOKENS:
                while not self.pool.available:
                    youngest = self._running[-1]
                    self._release(youngest)
                    self._waiting.appendleft(youngest)
                    self.preemptions += 1
                    if youngest is sequence:
                        return
                sequence.pages += self.cache.allocate(1)

    def _admit(self) -> bool:
        """Give one waiting sequence a slot and its pages. Returns whether one was admitted."""
        # A spare page for each running sequence keeps a newcomer from being preempted at once.
        slots, room = len(self._free_slots), self.pool.available - len(self._running)
        for sequence in self._waiting:
            if sequence.unread:  # just preempted, and its last token is needed to recompute it
                return False
            cache_handle, pages = sequence.cache_handle, pages_for(sequence.length)
            base = self.cache.find(cache_handle)
            if base is None:
                continue
            needed = pages - self.cache.pages_in_use(base)
            if not slots or needed > room:
                return False
            if not cache_handle or self.cache.fetch(cache_handle, base):
                break
            # It waits for the disk, and those that pass it must leave it a slot and its pages.
            slots -= 1
            room -= needed + 1
        else:
            return False
        self._waiting.remove(sequence)
        if cache_handle:
            others = (
                each.cache_handle
                for each in islice(self._waiting, MAX_COMPARED)
                if each.cache_handle
            )
            sequence.pages = self.cache.admit(cache_handle, base, others)
        else:
            sequence.pages = self.cache.allocate(pages)
        sequence.num_computed = base.end
        sequence.slot = self._free_slots.pop()
        self._running.append(sequence)
        return True

    def _advance(self, sequence: Sequence, max_tokens: int) -> Span:
        """Make the sequence's next span, of up to `max_tokens`, and count it as launched."""
        assert sequence.slot is not None
        start = sequence.num_computed
        end = min(sequence.length, start + max_tokens, start + sequence.chunk)
        scoring = None
        if sequence.scoring is not None and not sequence.unread:
            scoring = Scoring(sequence.tokens[start + 1 : end + 1], sequence.scoring)
        span = Span(
            slot=sequence.slot,
            start=start,
            tokens=(LAST_SAMPLED,) if sequence.unread else sequence.tokens[start:end],
            pages=sequence.pages,
            sampling=sequence.sampling if end == sequence.length else None,
            logits_edit=sequence.logits_edit if end == sequence.length else None,
            scoring=scoring,
            wants_logits=sequence.sampling is None,
        )
        sequence.num_computed = end
        if span.sampling:
            sequence.unread += 1
        return span

    def _speculate(self, sequence: Sequence, span: Span, draft_plan: DraftPlan) -> Span:
        """Add the planned drafts to a decode span, and ask the model drafter for more if planned.

        Drafts get a new page only if that leaves one for each running sequence.
        """
        drafts = draft_plan.drafts.get(sequence, [])
        room = len(sequence.pages) * PAGE_TOKENS - span.end
        if room < len(drafts):
            if self.pool.available > len(self._running):
                sequence.pages += self.cache.allocate(1)
            else:
                drafts = drafts[:room]
        sequence.verifying = bool(drafts)
        sequence.proposing = sequence in draft_plan.proposing
        if not (drafts or sequence.proposing):
            return span
        return replace(
            span,
            tokens=[*span.tokens, *drafts],
            pages=sequence.pages,
            drafts=len(drafts),
            propose=sequence.proposing,
        )

    def _release(self, sequence: Sequence) -> None:
        assert sequence.slot is not None
        self._running.remove(sequence)
        self._free_slots.append(sequence.slot)
        self.pool.release(sequence.pages)
        sequence.slot, sequence.pages = None, ()
        if sequence.cache_handle:
            self.cache.release(sequence.cache_handle)
