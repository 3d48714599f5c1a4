"""A stage with no tensors that enforces the `Span` contract.

Its "model" is a hash of the tokens that it finds in the span's pages, so a wrong page, slot,
position or token changes everything sampled afterwards. `alone` is the same model with no engine.
"""

import threading
import zlib
from dataclasses import dataclass

from finback.core.batch import LAST_SAMPLED, PAGE_TOKENS, SpanResult, pages_for
from finback.core.sampling import Token

VOCAB = 97
EOS = 1
PATIENCE = 60  # seconds; turns a deadlock into a failure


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
    streams = None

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
        self.batches = []
        self.in_flight = 0
        self.in_flight_at_launch = []
        self.closed = threading.Event()
        self._pages = [bytearray(PAGE_TOKENS) for _ in range(capacity.pages)]
        self._slots = [bytearray() for _ in range(capacity.slots)]
        self._last_sampled = [None] * capacity.slots

    def step(self, batch, streams=None):
        self.before_step(len(self.batches))
        assert not self.closed.is_set()
        assert self.in_flight <= self.devices
        assert 0 < sum(len(span.tokens) for span in batch) <= self.capacity.chunk
        assert len({span.slot for span in batch}) == len(batch)
        pages = [page for span in batch for page in span.pages]
        assert len(set(pages)) == len(pages)
        assert all(0 <= page < self.capacity.pages for page in pages)
        self.batches.append(batch)
        self.in_flight_at_launch.append(self.in_flight)
        self.in_flight += 1
        return FakeFuture(self, [self._run(span) for span in batch])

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
        history = b"".join(self._pages[page] for page in span.pages)[: span.end]
        self._slots[span.slot][span.start :] = tokens
        assert self._slots[span.slot] == history

        self._last_sampled[span.slot] = None
        if span.wants_logits:
            ends = range(span.start + 1, span.end + 1)
            return SpanResult(logits=[draw(history[:end], 0) for end in ends])
        if span.sampling is None:
            return SpanResult()
        token = self._last_sampled[span.slot] = draw(history, span.sampling.seed)
        if history[0] == self.poison:
            return SpanResult(finite=False)
        return SpanResult(tokens=(Token(token),))

    def peak_bytes(self):
        return 0

    def close(self):
        self.closed.set()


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
