"""A stage with no tensors that enforces the `Span` contract.

Its "model" is a hash of the tokens that it finds in the span's pages, so a wrong page, slot,
position or token changes everything sampled afterwards. `alone` is the same model with no engine.

A page also records the step that last wrote it, and a snapshot is a digest of all pages before it.
So a restore passes only on the very pages that were saved, not on others with the same tokens.
"""

import hashlib
import math
import threading
import zlib
from dataclasses import dataclass, replace

import numpy as np

from finback.core.batch import LAST_SAMPLED, PAGE_TOKENS, SpanResult, pages_for
from finback.core.errors import WorkerLostError
from finback.core.sampling import Token
from finback.core.saved_kv import SavedKV
from finback.stage.interface import Outage
from support.waiting import PATIENCE

VOCAB = 97
EOS = 1
LAYER_KEYS = ("tokens", "writers", "nothing")
PAGE_BYTES = PAGE_TOKENS + 4
SNAPSHOT_BYTES = 256


def draw(history, seed):
    return zlib.crc32(bytes(history), seed % 2**32) % VOCAB


def alone(prompt, seed, count, *, ignore_eos=True):
    history = list(prompt)
    for _ in range(count):
        token = draw(history, seed)
        if token == EOS and not ignore_eos:
            break
        history.append(token)
    return history[len(prompt) :]


def logits_alone(prompt):
    return [draw(prompt[: end + 1], 0) for end in range(len(prompt))]


@dataclass
class FakeFuture:
    stage: "FakeStage"
    results: list
    hidden = None

    def result(self):
        self.stage.in_flight -= 1
        return self.results


class FakeStage:
    """`before_step(number)` runs on the engine's thread, so a test can act at an exact step."""

    def __init__(self, capacity, *, devices=1, before_step=lambda number: None, poison=None):
        self.devices = devices
        self.capacity = capacity
        self.before_step = before_step
        self.poison = poison  # a history that opens with this token has non-finite logits
        self.drafter = None  # from a history and a seed to drafts
        self.batches = []
        self.in_flight = 0
        self.in_flight_at_launch = []
        self.closed = threading.Event()
        self._pages = [bytearray(PAGE_TOKENS) for _ in range(capacity.pages)]
        self._writers = [bytes(4)] * capacity.pages
        self._slots = [bytearray() for _ in range(capacity.slots)]
        self._last_sampled = [None] * capacity.slots

    def step(self, batch, hidden=None):
        self.before_step(len(self.batches))
        assert not self.closed.is_set()
        assert self.in_flight <= self.devices
        assert 0 < sum(len(span.tokens) for span in batch) <= self.capacity.chunk
        assert len({span.slot for span in batch}) == len(batch)
        pages = [page for span in batch for page in span.pages]
        for span in batch:
            assert len(set(span.pages)) == len(span.pages)
            assert all(pages.count(page) == 1 for page in _written(span))
        assert all(0 <= page < self.capacity.pages for page in pages)
        self.batches.append(batch)
        self.in_flight_at_launch.append(self.in_flight)
        self.in_flight += 1
        for span in batch:
            if span.restore:
                self._restore(span)
        results = [self._run(span) for span in batch]
        saved = [tuple(self._save(span, *stretch) for stretch in span.saves) for span in batch]
        return FakeFuture(self, [replace(r, saved=s) for r, s in zip(results, saved, strict=True)])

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

    def _run(self, span):
        assert 0 <= span.slot < self.capacity.slots
        assert span.start < span.end <= self.capacity.ctx
        assert len(span.pages) >= pages_for(span.end)
        tokens = list(span.tokens)
        if LAST_SAMPLED in tokens:
            assert len(tokens) == 1
            tokens = [self._last_sampled[span.slot]]
        assert all(0 <= token < VOCAB for token in tokens)

        for position, token in enumerate(tokens, span.start):
            page, offset = divmod(position, PAGE_TOKENS)
            self._pages[span.pages[page]][offset] = token
            self._writers[span.pages[page]] = len(self.batches).to_bytes(4)
        history = b"".join(self._pages[page] for page in span.pages)[: span.end]
        self._slots[span.slot][span.start :] = tokens
        assert self._slots[span.slot] == history

        self._last_sampled[span.slot] = None
        if span.wants_logits:
            ends = range(span.start + 1, span.end + 1)
            return SpanResult(logits=[draw(history[:end], 0) for end in ends])
        if span.sampling is None:
            return SpanResult()
        if history[0] == self.poison:
            self._last_sampled[span.slot] = 0
            return SpanResult(finite=False)
        ends = range(span.end - span.drafts, span.end + 1)
        drawn = [draw(history[:end], span.sampling.seed) for end in ends]
        tokens = drawn[: span.accepted(drawn) + 1]
        known = [*history[: ends[0]], *tokens]
        proposal = self.drafter(known, span.sampling.seed) if span.propose else ()
        self._last_sampled[span.slot] = None if span.drafts else tokens[0]
        return SpanResult(tokens=tuple(map(Token, tokens)), proposal=tuple(proposal))

    def peak_bytes(self):
        return 0

    def close(self):
        self.closed.set()


def _written(span):
    restored = (
        [page for each in span.restore.contents for page in each.pages] if span.restore else []
    )
    return [*restored, *span.pages[span.start // PAGE_TOKENS : pages_for(span.end)]]


class LostStep:
    def result(self):
        raise WorkerLostError("It was lost.")


class Flaky:
    """Loses its worker at each step in `deaths`. With `repairs`, another is there at once."""

    def __init__(self, capacity, deaths, *, repairs=True, deadline=math.inf):
        self.capacity = capacity
        self.deaths, self.repairs, self.deadline = deaths, repairs, deadline
        self.steps, self.missing, self.died = 0, False, threading.Event()
        self.inner = FakeStage(self.capacity, devices=2)

    def step(self, batch, hidden=None):
        self.steps += 1
        if self.steps in self.deaths:
            self.inner, self.missing = None, not self.repairs
            self.died.set()
        return self.inner.step(batch) if self.inner else LostStep()

    def outage(self):
        return Outage("It is missing.", self.deadline) if self.missing else None

    def resume(self):
        if not self.missing:
            self.inner = FakeStage(self.capacity, devices=2)

    def disconnect(self):
        pass

    def close(self):
        pass


class Gate:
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
