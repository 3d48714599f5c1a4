"""A real `Model` and `Engine` over a stage that samples whatever a test has scripted."""

import threading
from dataclasses import dataclass, field

import numpy as np

from finback.api import Model
from finback.core.batch import PAGE_TOKENS, LogitsEdit, SpanResult, pages_for
from finback.core.placement import Capacity, Placement
from finback.core.sampling import Sampling, Token
from finback.core.saved_kv import SavedKV
from finback.engine.cache.settings import CacheSettings
from finback.stage.interface import StepFuture
from support.waiting import PATIENCE


@dataclass
class Served:
    """What the stage saw of one request."""

    prompt: list
    script: list
    sampling: Sampling | None = None
    logits_edit: LogitsEdit | None = None
    cached: int = 0  # tokens of the prompt that came from a snapshot
    reply: list = field(default_factory=list)

    @property
    def sampled(self):
        return len(self.reply)

    def note_edit(self, late_edit):
        self.logits_edit = late_edit.result()


class ScriptedStage:
    """Answers each request with `script`, then the end-of-sequence token for ever.

    An exception in the script fails the step that reaches it. At a `Pause` the step waits. The
    script may also be a function from a prompt's tokens to such a list. A snapshot holds the
    tokens before it, and pages hold nothing.
    """

    failure = None

    def __init__(self, eos):
        self.script = []
        self.served = []
        self.reported_health = ()  # a test that gives the placement stages sets one for each
        self._eos = eos
        self._slots = {}

    def step(self, batch, hidden=None, *, background=False):
        results = [self._run(span) for span in batch]
        saved = [self._saved(span) for span in batch]
        return StepFuture(wait=lambda: results, saves=[lambda: saved])

    def _saved(self, span):
        served = self._slots[span.slot]
        return tuple(
            SavedKV(
                pages={0: np.zeros(((end - start) // PAGE_TOKENS, 1), np.uint8)},
                snapshot={0: np.array((served.prompt + served.reply)[:end], "i4").view(np.uint8)},
            )
            for start, end in span.saves
        )

    def _run(self, span):
        resumed = span.restore is not None and span.restore.snapshot is not None
        if span.start == 0 or resumed:
            before = span.restore.snapshot[0].view("i4").tolist() if resumed else []
            script = self.script if callable(self.script) else list(self.script)
            self._slots[span.slot] = Served(before, script, cached=len(before))
            self.served.append(self._slots[span.slot])
        served = self._slots[span.slot]
        if not served.sampled:
            served.prompt += span.tokens
        targets = span.scoring.targets if span.scoring else ()
        scores = tuple(Token(target, -2.0) for target in targets)
        if span.sampling is None:
            return SpanResult(scores=scores)
        if callable(served.script):
            served.script = served.script(served.prompt)
        served.sampling = span.sampling
        if span.late_edit:
            span.late_edit.add_done_callback(served.note_edit)
        else:
            served.logits_edit = span.logits_edit
        token = self._token(served)
        served.reply.append(token.id)
        return SpanResult(tokens=(token,), scores=scores)

    def _token(self, served):
        item = served.script.pop(0) if served.script else self._eos
        if isinstance(item, Pause):
            item.hold()
            return self._token(served)
        if isinstance(item, Exception):
            raise item
        wanted = served.sampling.logprobs
        if wanted is None:
            return Token(item)
        ranked = ((item, -0.5), (item + 1, -1.5), (item + 2, float("-inf")))
        return Token(item, -0.5, ranked[:wanted])

    def peak_bytes(self):
        return 0

    def health(self):
        return self.reported_health

    def close(self):
        pass


class Pause:
    """A script item that holds the engine for a `with` block, with the last token unread."""

    def __init__(self):
        self._reached = threading.Event()
        self._released = threading.Event()

    def hold(self):
        self._reached.set()
        assert self._released.wait(PATIENCE)

    def wait(self):
        assert self._reached.wait(PATIENCE)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._released.set()


def scripted_model(vocabulary, *, ctx=4096, slots=4, cache=False):
    capacity = Capacity(ctx=ctx, chunk=512, slots=slots, pages=slots * pages_for(ctx))
    stage = ScriptedStage(vocabulary.eos)
    placement = Placement(stages=(), capacity=capacity, reason="Scripted.")
    settings = CacheSettings(host_bytes=2**28) if cache else None
    return Model("scripted", vocabulary, placement, stage, settings), stage
