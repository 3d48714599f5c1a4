"""Decides what each step holds, and accounts for slots and pages. Plain integers only.

Requests are admitted in order of arrival. In a step, decodes come first, then prompts shorter than
the oldest, then the rest in order: so a long prompt holds up nobody for long.

A step is planned before the last one's tokens are read, so the plan counts tokens that are still
in flight. Steps run in order, so a slot or a page can be handed on as soon as its owner's last step
has been planned.

A decode must leave the last device before its successor can enter the first. So with several
devices, decoding sequences take turns in as many groups, and each device works on another group.
A prompt's chunks do not wait for each other, and go into every step.
"""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from finback.core.batch import LAST_SAMPLED, PAGE_TOKENS, Scoring, Span, Steering, pages_for
from finback.core.placement import Capacity
from finback.core.sampling import Sampling

MOST_UNREAD = 2  # a sequence's decodes cannot overlap, so any more would only be wasted at its end


@dataclass(eq=False, kw_only=True)
class Sequence:
    tokens: list[int]  # the prompt, then each sampled token once it is read
    limit: int  # the length at which it is complete
    chunk: int  # most tokens in one span
    sampling: Sampling | None  # None asks for the prompt's logits instead of new tokens
    steering: Steering | None = None  # of its next draw
    most_unread: int = MOST_UNREAD  # 1 if its steering depends on its last token
    scoring: int | None = None  # alternatives for each prompt token, until all are scored

    solitary: bool = False  # it may be what kills a worker, so its steps hold nobody else

    unread: int = 0  # tokens that launched steps will sample
    fed: int = 0  # positions that launched steps cover
    turn: int = 0  # the number of the last step that it was in
    slot: int | None = None
    pages: tuple[int, ...] = ()  # replaced only when it grows: stages skip an unchanged tuple

    @property
    def length(self) -> int:
        return len(self.tokens) + self.unread

    @property
    def backlog(self) -> int:
        return self.length - self.fed

    def accept(self, token: int) -> None:
        self.scoring = None
        self.tokens.append(token)
        self.unread -= 1


class Scheduler:
    def __init__(self, capacity: Capacity, devices: int = 1) -> None:
        self.devices = devices
        self.preemptions = 0
        self._steps = 0
        self._chunk = capacity.chunk
        self._free_slots = list(reversed(range(capacity.slots)))
        self._free_pages = list(reversed(range(capacity.pages)))
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []  # oldest first

    @property
    def free_slots(self) -> int:
        return len(self._free_slots)

    @property
    def free_pages(self) -> int:
        return len(self._free_pages)

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def add(self, sequence: Sequence) -> None:
        self._waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Plan nothing more for a sequence, wherever it is."""
        if sequence.slot is not None:
            self._release(sequence)
        elif sequence in self._waiting:
            self._waiting.remove(sequence)

    def start_over(self, sequences: Iterable[Sequence]) -> None:
        """All state is gone, and no step is in flight. `sequences` are all that are unfinished."""
        while self._running:
            self._release(self._running[-1])
        self._waiting = deque(sequences)
        for sequence in self._waiting:
            sequence.unread = 0

    def schedule(self) -> dict[Sequence, Span]:
        """Plan the next step, which the caller must launch. Empty when there is nothing to do."""
        self._grow_or_preempt()
        while self._admit():
            pass
        self._steps += 1
        step: dict[Sequence, Span] = {}
        rows = self._chunk
        for sequence, most in self._claims(self._due()):
            if rows:
                sequence.turn = self._steps
                step[sequence] = self._advance(sequence, min(rows, most))
                rows -= len(step[sequence].tokens)
        for sequence in step:
            if sequence.fed == sequence.limit or (
                sequence.sampling and sequence.length == sequence.limit
            ):
                self._release(sequence)
        return step

    def _claims(self, due: list[Sequence]) -> list[tuple[Sequence, int]]:
        """Who gets rows, in order, and the most that each may take.

        The shortest prompts may overtake the oldest with half of a step. It keeps the other half.
        """
        if suspect := next((each for each in self._running if each.solitary), None):
            return [(suspect, self._chunk)] if suspect in due else []
        claims = [(each, 1) for each in due if each.backlog == 1]
        prompts, room = [each for each in due if each.backlog > 1], self._chunk // 2
        for sequence in sorted(prompts, key=lambda each: each.backlog):
            if not room or sequence is prompts[0]:
                break
            prompts.remove(sequence)
            claims.append((sequence, min(sequence.backlog, room)))
            room -= claims[-1][1]
        return claims + [(each, self._chunk) for each in prompts]

    def _due(self) -> list[Sequence]:
        """Oldest first: all that read a prompt, and the decodes that have waited longest."""
        decoding = [each for each in self._running if each.backlog == 1]
        decoding.sort(key=lambda each: each.turn)
        resting = set(decoding[math.ceil(len(decoding) / self.devices) :])
        return [
            each for each in self._running if each not in resting and each.unread < each.most_unread
        ]

    def _grow_or_preempt(self) -> None:
        """Give each running sequence room for its next token, at the cost of the youngest.

        The pool holds the longest sequence, so the oldest always gets its page.
        """
        for sequence in self._running:  # preemption shortens the list from its far end
            if sequence.length > len(sequence.pages) * PAGE_TOKENS:
                if not self._free_pages:
                    youngest = self._running[-1]
                    self._release(youngest)
                    self._waiting.appendleft(youngest)
                    self.preemptions += 1
                    if youngest is sequence:
                        return
                sequence.pages += (self._free_pages.pop(),)

    def _admit(self) -> bool:
        if not (self._waiting and self._free_slots):
            return False
        sequence = self._waiting[0]
        if sequence.unread:  # just preempted, and its last token is needed to recompute it
            return False
        pages = pages_for(sequence.length)
        # A spare page for each running sequence keeps a newcomer from being preempted at once.
        if pages + len(self._running) > len(self._free_pages):
            return False
        sequence.fed = 0
        sequence.slot = self._free_slots.pop()
        sequence.pages = tuple(self._free_pages.pop() for _ in range(pages))
        self._running.append(self._waiting.popleft())
        return True

    def _advance(self, sequence: Sequence, rows: int) -> Span:
        assert sequence.slot is not None
        start = sequence.fed
        end = min(sequence.length, start + rows, start + sequence.chunk)
        scoring = None
        if sequence.scoring is not None and not sequence.unread:
            scoring = Scoring(sequence.tokens[start + 1 : end + 1], sequence.scoring)
        span = Span(
            slot=sequence.slot,
            start=start,
            tokens=(LAST_SAMPLED,) if sequence.unread else sequence.tokens[start:end],
            pages=sequence.pages,
            sampling=sequence.sampling if end == sequence.length else None,
            steering=sequence.steering if end == sequence.length else None,
            scoring=scoring,
            wants_logits=sequence.sampling is None,
        )
        sequence.fed = end
        if span.sampling:
            sequence.unread += 1
        return span

    def _release(self, sequence: Sequence) -> None:
        assert sequence.slot is not None
        self._running.remove(sequence)
        self._free_slots.append(sequence.slot)
        self._free_pages.extend(sequence.pages)
        sequence.slot, sequence.pages = None, ()
