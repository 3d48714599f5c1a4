"""Ways into an engine that only the benchmarks and the tests need."""

import math
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from finback.api import Model
from finback.core.batch import MAX_PROPOSING
from finback.core.errors import EngineError
from finback.engine.engine import Engine
from finback.engine.sequence import Sequence
from finback.engine.speculation.controller import DraftController, DraftPlan, offer
from finback.engine.speculation.draft_state import DraftState
from finback.engine.speculation.ngram import NgramDrafter
from finback.engine.speculation.settings import Speculation


@dataclass(frozen=True, kw_only=True)
class Steered(Speculation):
    """Speculation with any host drafter, and perhaps a fixed number of drafts. See `speculate`."""

    host_drafter: Callable[[list[int]], Any] = NgramDrafter  # whatever has its `draft`
    forced: int | None = None  # verify so many drafts, whatever that costs


class _ForcingController(DraftController):
    """A controller that obeys `Steered.forced`, and otherwise chooses as usual."""

    def _choose(
        self, decodes: list[Sequence], draft_states: Mapping[Sequence, DraftState], room: int
    ) -> DraftPlan | None:
        forced = {each: getattr(s.settings, "forced", None) for each, s in draft_states.items()}
        if all(count is None for count in forced.values()):
            return super()._choose(decodes, draft_states, room)
        drafts: dict[Sequence, list[int]] = {}
        for each, draft_state in draft_states.items():
            if each.edit_follows_tokens and each.progress.unread:
                return None  # it can have drafts only once its step in flight has been read
            even_part = math.ceil(room / (len(draft_states) - len(drafts)))
            count = min(forced[each] or 0, each.max_drafts, even_part)
            drafts[each] = offer(each, draft_state)[0][:count]
            room -= len(drafts[each])
        proposing = [each for each, state in draft_states.items() if state.settings.proposed]
        return DraftPlan(drafts, frozenset(proposing[:MAX_PROPOSING]))


def speculate(target: Model | Engine, speculation: Speculation | None) -> None:
    """Choose how later requests draft. Those already submitted keep their own settings."""
    engine = _engine_of(target)
    if not isinstance(engine._scheduler.controller, _ForcingController):
        engine._scheduler.controller = _ForcingController(engine.capacity.chunk)
    engine.speculation = speculation


def free_cached_pages(target: Model | Engine) -> None:
    """Free the pages that only the prefix cache holds, as a crowd of requests would."""
    loop, done = _engine_of(target)._loop, threading.Event()

    def read_and_free(*, wait: bool) -> bool:  # on the engine's thread, which owns the cache
        del loop._read_inbox
        goes_on = loop._read_inbox(wait=False)
        loop._cache._store.reclaim(loop._scheduler.pool.size)
        done.set()
        return goes_on

    loop._read_inbox = read_and_free
    loop._inbox.wake()
    while not done.wait(0.1):
        if loop.failure is not None:
            raise EngineError(loop.failure)


def _engine_of(target: Model | Engine) -> Engine:
    return target._engine if isinstance(target, Model) else target
