"""Measures the TTFT of a short turn that follows a history in the prefix cache."""

from __future__ import annotations

import random
import time
from dataclasses import dataclass
from statistics import median
from typing import TYPE_CHECKING

from finback.core.batch import page_start
from finback.core.errors import EngineError, OptionError
from finback.core.placement import Capacity
from finback.engine.benchmark.requests import Submit, drain

if TYPE_CHECKING:
    from finback.engine.generation import Generation

CHAT_TOP_P = 0.95  # the default of a chat that thinks and has tools, as an agent's does
TIMED_TURNS = 5
UNIQUE_TOKENS = 8


@dataclass(frozen=True)
class TurnLatency:
    """The median TTFT of `tokens` new tokens after a cached history of `depth`."""

    depth: int
    tokens: int
    ttft_s: float


class History:
    """A history of random tokens, which is prefilled into the prefix cache when it is made."""

    def __init__(self, submit: Submit, vocab: int, depth: int) -> None:
        self._submit = submit
        self._ids = range(vocab)
        self._rng = random.Random(depth)
        self._tokens = new_history(self._rng, vocab, depth)
        # The cache saves what precedes a prompt's final token, so one more must follow.
        drain([submit_chat(submit, [*self._tokens, 0], max_tokens=1, seed=0)])

    def run_turn(self, tokens: int) -> tuple[float, float]:
        """Follow the history with fresh tokens. Returns when that began, and its first token came.

        The times are those of `perf_counter`, and include what `submit` does with a long prompt.
        """
        prompt = self._tokens + self._rng.choices(self._ids, k=tokens)
        began = time.perf_counter()
        generation = submit_chat(self._submit, prompt, max_tokens=1, seed=0)
        drain([generation])
        check_cached(generation, len(self._tokens))
        return began, generation.sampled_at[0]

    def measure(self, tokens: int) -> TurnLatency:
        """Warm up with one turn of this length, and take the median of several more."""
        self.run_turn(tokens)
        turns = [self.run_turn(tokens) for _ in range(TIMED_TURNS)]
        return TurnLatency(len(self._tokens), tokens, median(end - began for began, end in turns))


def context_tokens(depth: int, tokens: int) -> int:
    """The context that a turn needs, with its one sampled token."""
    return depth + tokens + 1


def check_fits(capacity: Capacity, depth: int, tokens: int) -> None:
    """Refuse a turn that is too long for the context."""
    if (length := context_tokens(depth, tokens)) > capacity.ctx:
        raise OptionError(
            f"A turn of {tokens} tokens at depth {depth} needs a context of {length} tokens, "
            f"and it is {capacity.ctx}."
        )


def new_history(rng: random.Random, vocab: int, length: int) -> list[int]:
    """Make random tokens. The first few are unseeded, since a disk may hold an earlier run's."""
    opening = random.Random().choices(range(vocab), k=min(length, UNIQUE_TOKENS))
    return opening + rng.choices(range(vocab), k=length - len(opening))


def submit_chat(submit: Submit, prompt: list[int], *, max_tokens: int, seed: int) -> Generation:
    """Submit a prompt with an agent's default sampling, for a reply of exactly `max_tokens`."""
    return submit(
        prompt, max_tokens=max_tokens, temperature=1.0, top_p=CHAT_TOP_P, seed=seed, ignore_eos=True
    )


def check_cached(generation: Generation, computed: int) -> None:
    """Fail unless the prefix cache served every whole page of `computed` earlier tokens."""
    expected = page_start(computed)
    if generation.cached_tokens < expected:
        raise EngineError(
            f"The prefix cache had only {generation.cached_tokens} of a history's {expected} "
            "tokens, so no TTFT holds. Raise --kv-ram."
        )
