"""A real `Model` and `Engine` over a stage that samples whatever a test has scripted."""

import threading
from dataclasses import dataclass

from finback.api import Model
from finback.core.batch import SpanResult, Steering, pages_for
from finback.core.placement import Capacity, Placement
from finback.core.sampling import Sampling, Token

PATIENCE = 60  # seconds; turns a deadlock into a failure


@dataclass
class Served:
    """What the stage saw of one request."""

    prompt: list
    script: list
    sampling: Sampling | None = None
    steering: Steering | None = None
    sampled: int = 0


@dataclass
class _Done:
    results: list
    streams = None

    def result(self):
        return self.results


class ScriptedStage:
    """Answers each request with `script`, then the end-of-sequence token for ever.

    An exception in the script fails the step that reaches it. At a `Pause` the step waits. The
    script may also be a function from a prompt's tokens to such a list.
    """

    def __init__(self, eos):
        self.script = []
        self.served = []
        self._eos = eos
        self._slots = {}

    def step(self, batch, streams=None):
        return _Done([self._run(span) for span in batch])

    def _run(self, span):
        if span.start == 0:
            script = self.script if callable(self.script) else list(self.script)
            self._slots[span.slot] = Served([], script)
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
        served.sampling, served.steering = span.sampling, span.steering
        served.sampled += 1
        return SpanResult(tokens=(self._token(served),), scores=scores)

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

    def close(self):
        pass


class Pause:
    """Holds the engine inside a `with` block. The token before it is still unread meanwhile."""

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


def scripted_model(vocabulary, *, ctx=4096, slots=4):
    capacity = Capacity(ctx=ctx, chunk=512, slots=slots, pages=slots * pages_for(ctx))
    stage = ScriptedStage(vocabulary.eos)
    placement = Placement(stages=(), capacity=capacity, reason="Scripted.")
    return Model("scripted", vocabulary, placement, stage), stage
