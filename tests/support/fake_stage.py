"""A stage with no tensors that enforces the `Span` contract.

Its "model" is a hash of the tokens that it finds in the span's pages, so a wrong page, slot,
position or token changes everything sampled afterwards. `alone` is the same model with no engine.

A page also records the step that last wrote it, and a snapshot is a digest of all pages before it.
So a restore passes only on the very pages that were saved, not on others with the same tokens.

A step runs as late as the contract allows: when it is waited for, and in the background only after
later decode steps. So whatever is handed on too early is overwritten.
"""

import hashlib
import math
import threading
import zlib
from collections import deque
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from finback.core.batch import LAST_PROPOSED, PAGE_TOKENS, SpanResult, pages_for
from finback.core.errors import WorkerLostError
from finback.core.sampling import Token
from finback.core.saved_kv import SavedKV
from finback.stage.interface import Outage, StepFuture
from support.waiting import PATIENCE

VOCAB = 97
EOS = 1
LAYER_KEYS = ("tokens", "writers", "nothing")
PAGE_BYTES = PAGE_TOKENS + 4
SNAPSHOT_BYTES = 256


def draw(history, seed):
    return zlib.crc32(bytes(history), seed % 2**32) % VOCAB


def edited(token, edit):
    """Any change of a bias or a penalty moves the sample, and a mask moves it to an allowed one."""
    if edit is None:
        return token
    token += round(10 * sum(edit.bias.values()))
    token += int.from_bytes(edit.repeated or b"").bit_count()
    allowed = int.from_bytes(edit.allowed, "little") if edit.allowed else -1
    return next(each % VOCAB for each in range(token, token + VOCAB) if allowed >> each % VOCAB & 1)


def alone(prompt, seed, count, *, ignore_eos=True, processor=None):
    history = list(prompt)
    if processor:
        processor.read_prompt(prompt)
    for _ in range(count):
        token = edited(draw(history, seed), processor and processor.logits_edit())
        if token == EOS and not ignore_eos:
            break
        history.append(token)
        if processor:
            processor.advance(token)
    return history[len(prompt) :]


def logits_alone(prompt):
    return [draw(prompt[: end + 1], 0) for end in range(len(prompt))]


@dataclass(eq=False)
class _Launched:
    number: int
    batch: list
    background: bool
    due: int  # a background step is done once so many decode steps have been read
    results: list | None = None


class FakeStage:
    """`before_step(number)` runs on the engine's thread, so a test can act at an exact step.

    A background step lets `lag` later decode steps overtake it, unless it is waited for.
    """

    failure = None

    def __init__(self, capacity, *, devices=1, before_step=lambda number: None, poison=None, lag=2):
        self.lag = lag
        self.devices = devices
        self.capacity = capacity
        self.before_step = before_step
        self.poison = poison  # a history that opens with this token has non-finite logits
        self.drafter = None  # from a history and a seed to drafts
        self.batches = []
        self.prompt_steps, self.decode_steps = [], []  # `batches`, by kind
        self.in_flight_at_launch = []
        self.closed = threading.Event()
        self._pages = [bytearray(PAGE_TOKENS) for _ in range(capacity.pages)]
        self._writers = [bytes(4)] * capacity.pages
        self._slots = [bytearray() for _ in range(capacity.slots)]
        self._last_sampled = [None] * capacity.slots
        self._rejected = [None] * capacity.slots  # of the last span's drafts, if it had any
        self._proposals = [()] * capacity.slots
        self._prompts, self._decodes = deque(), deque()  # launched and not read

    @property
    def in_flight(self):
        return len(self._prompts) + len(self._decodes)

    def step(self, batch, hidden=None, *, background=False):
        self.before_step(len(self.batches))
        assert not self.closed.is_set()
        queue = self._prompts if background else self._decodes
        assert len(queue) <= self.devices
        for span in batch:
            if background:
                assert not any([span.runs_ahead, span.drafts, span.late_edit, span.rewinds])
            else:
                assert (len(span.tokens), span.restore) == (span.num_samples, None)
                assert not (span.rewinds and span.saves)
        assert 0 < sum(len(span.tokens) for span in batch) <= self.capacity.chunk
        assert len({span.slot for span in batch}) == len(batch)
        pages = [page for span in batch for page in span.pages]
        for span in batch:
            assert len(set(span.pages)) == len(span.pages)
            assert all(pages.count(page) == 1 for page in _written(span))
        assert all(0 <= page < self.capacity.pages for page in pages)
        self.batches.append(batch)
        self.in_flight_at_launch.append(self.in_flight)
        (self.prompt_steps if background else self.decode_steps).append(batch)
        step = _Launched(len(self.batches), batch, background, len(self.decode_steps) + self.lag)
        queue.append(step)
        return StepFuture(
            wait=partial(self._wait, step),
            done=partial(self._done, step),
            saves=[lambda: [result.saved for result in step.results]],
        )

    def _done(self, step):
        decodes_read = len(self.decode_steps) - len(self._decodes)
        return step.results is not None or (step.background and decodes_read >= step.due)

    def _wait(self, step):
        if step.results is None:
            if step.background:
                assert self._done(step) or not self._decodes, "decodes are kept waiting"
            assert (self._prompts if step.background else self._decodes).popleft() is step
            for span in step.batch:
                if span.restore:
                    self._restore(span)
            results = [self._run(self._filled_in(span), step.number) for span in step.batch]
            step.results = [
                replace(result, saved=tuple(self._save(span, *each) for each in span.saves))
                for span, result in zip(step.batch, results, strict=True)
            ]
        return [replace(result, saved=()) for result in step.results]

    def _filled_in(self, span):
        if not span.runs_ahead:
            assert (span.rewinds, span.late_edit) == (False, None)
            return span
        rejected, proposal = self._rejected[span.slot], self._proposals[span.slot]
        assert span.rewinds == (rejected is not None)
        drafts = [
            proposal[index] if draft == LAST_PROPOSED else draft
            for index, draft in enumerate(span.drafted)
        ]
        return replace(
            span,
            start=span.start - (rejected or 0),
            tokens=[self._last_sampled[span.slot], *drafts],
            logits_edit=span.late_edit.result(timeout=0) if span.late_edit else span.logits_edit,
        )

    def _restore(self, span):
        assert span.start % PAGE_TOKENS == 0
        before = span.pages[: span.start // PAGE_TOKENS]
        for contents in span.restore.contents:
            layers = contents.layers
            assert layers[2].shape == (len(contents.pages), 0)
            for page, tokens, writer in zip(contents.pages, layers[0], layers[1], strict=True):
                assert page in before
                self._pages[page], self._writers[page] = bytearray(tokens), bytes(writer)
        assert bytes(span.restore.snapshot[0]) == self._digest(before)
        self._slots[span.slot] = bytearray(b"".join(self._pages[page] for page in before))

    def _save(self, span, start, end):
        assert start % PAGE_TOKENS == end % PAGE_TOKENS == 0
        assert start <= end
        assert span.start < end <= span.end
        before = span.pages[: end // PAGE_TOKENS]
        pages = before[start // PAGE_TOKENS :]
        layers = [[self._pages[page] for page in pages], [self._writers[page] for page in pages]]
        return SavedKV(
            pages={
                layer: np.array([list(row) for row in rows], np.uint8)
                for layer, rows in enumerate([*layers, [b""] * len(pages)])
            },
            snapshot={0: np.array(list(self._digest(before)), np.uint8)},
        )

    def _digest(self, pages):
        state = b"".join(self._pages[page] + self._writers[page] for page in pages)
        return hashlib.shake_128(state).digest(SNAPSHOT_BYTES)

    def _run(self, span, number):
        assert 0 <= span.slot < self.capacity.slots
        assert span.start < span.end <= self.capacity.ctx
        assert len(span.pages) >= pages_for(span.end)
        tokens = list(span.tokens)
        assert all(0 <= token < VOCAB for token in tokens)

        for position, token in enumerate(tokens, span.start):
            page, offset = divmod(position, PAGE_TOKENS)
            self._pages[span.pages[page]][offset] = token
            self._writers[span.pages[page]] = number.to_bytes(4)
        history = b"".join(self._pages[page] for page in span.pages)[: span.end]
        self._slots[span.slot][span.start :] = tokens
        assert self._slots[span.slot] == history

        self._last_sampled[span.slot], self._proposals[span.slot] = None, ()
        self._rejected[span.slot] = span.drafts or None
        if span.wants_logits:
            ends = range(span.start + 1, span.end + 1)
            return SpanResult(logits=[draw(history[:end], 0) for end in ends])
        if span.sampling is None:
            return SpanResult()
        if history[0] == self.poison:
            self._last_sampled[span.slot] = 0
            return SpanResult(finite=False)
        ends = range(span.end - span.drafts, span.end + 1)
        drawn = [edited(draw(history[:end], span.sampling.seed), span.logits_edit) for end in ends]
        wrong = (index for index, draft in enumerate(span.drafted) if draft != drawn[index])
        tokens = drawn[: next(wrong, span.drafts) + 1]
        known = [*history[: ends[0]], *tokens]
        proposal = self.drafter(known, span.sampling.seed) if span.propose else ()
        self._last_sampled[span.slot], self._proposals[span.slot] = tokens[-1], proposal
        if span.drafts:
            self._rejected[span.slot] = span.num_samples - len(tokens)
        return SpanResult(tokens=tuple(map(Token, tokens)), proposal=tuple(proposal))

    def peak_bytes(self):
        return 0

    def health(self):
        return ()

    def close(self):
        self.closed.set()


def _written(span):
    restored = (
        [page for each in span.restore.contents for page in each.pages] if span.restore else []
    )
    return [*restored, *span.pages[span.start // PAGE_TOKENS : pages_for(span.end)]]


def _lost():
    raise WorkerLostError("It was lost.")


class Flaky:
    """Loses its worker at each step in `deaths`. With `repairs`, another is there at once."""

    failure = None

    def __init__(self, capacity, deaths, *, repairs=True, deadline=math.inf):
        self.capacity = capacity
        self.deaths, self.repairs, self.deadline = deaths, repairs, deadline
        self.steps, self.missing, self.died = 0, False, threading.Event()
        self.batches = []
        self.inner = FakeStage(self.capacity, devices=2)

    def step(self, batch, hidden=None, *, background=False):
        self.steps += 1
        self.batches.append(batch)
        if self.steps in self.deaths:
            self.inner, self.missing = None, not self.repairs
            self.died.set()
        return self.inner.step(batch, background=background) if self.inner else StepFuture(_lost)

    def outage(self):
        return Outage("It is missing.", self.deadline) if self.missing else None

    def resume(self):
        if not self.missing:
            self.inner = FakeStage(self.capacity, devices=2)

    def disconnect(self):
        pass

    def close(self):
        pass


class Brake:
    """A `before_step` that holds the engine before one step until the test lets it go."""

    def __init__(self, step=0):
        self._step = step
        self._reached = threading.Event()
        self._opened = threading.Event()

    def __call__(self, number):
        if number == self._step:
            self._reached.set()
            assert self._opened.wait(PATIENCE)

    def wait(self):
        assert self._reached.wait(PATIENCE)

    def open(self):
        self._opened.set()
