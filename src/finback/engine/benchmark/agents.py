"""Measures latency and throughput while several coding agents work at once.

Each agent follows a seeded script: it appends a tool's result to its history, waits for the reply,
appends that too, and goes on at once. The histories are prefilled before the clock starts,
because a real agent has built its own up turn by turn, and so never waits for all of it.
"""

from __future__ import annotations

import asyncio
import math
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import quantiles

from finback.core.batch import PAGE_TOKENS, pages_for
from finback.core.errors import OptionError
from finback.core.placement import Capacity
from finback.engine.benchmark.requests import Submit, drain
from finback.engine.benchmark.turns import check_cached, new_history, submit_chat

# Each pair is the least and the most tokens.
HISTORY_TOKENS = (8000, 64000)
RESULT_TOKENS = (50, 4000)
REPLY_TOKENS = (50, 500)
TURNS = 6


@dataclass(frozen=True)
class Script:
    """The lengths in one agent's episode, which depend only on the agent's number."""

    number: int
    history: int
    turns: tuple[tuple[int, int], ...]  # the tokens of a tool's result, and of the reply to it

    @property
    def length(self) -> int:
        """The length of the sequence after its last reply."""
        return self.history + sum(result + reply for result, reply in self.turns)


@dataclass(frozen=True, kw_only=True)
class AgentRun:
    """What a number of agents measured, over all of their turns."""

    agents: int
    ttft_p50_s: float
    ttft_p95_s: float
    itl_p99_s: float
    output_tok_s: float


@dataclass(frozen=True)
class _ReplyTimes:
    """When a turn was submitted, and when each token of its reply came."""

    began: float
    sampled_at: list[float]


def scripts_for(agents: int) -> list[Script]:
    """Return the scripts of so many agents. A larger number only adds scripts."""
    scripts = []
    for number in range(agents):
        rng = random.Random(number)
        history = _length(rng, HISTORY_TOKENS)
        turns = [(_length(rng, RESULT_TOKENS), _length(rng, REPLY_TOKENS)) for _ in range(TURNS)]
        scripts.append(Script(number, history, tuple(turns)))
    return scripts


def pool_tokens(scripts: Sequence[Script]) -> int:
    """The tokens of KV cache that hold every episode whole, with a spare page for each."""
    return sum(pages_for(script.length) + 1 for script in scripts) * PAGE_TOKENS


def check_fits(capacity: Capacity, scripts: Sequence[Script]) -> None:
    """Refuse episodes that are too long for the context. Few slots or pages only slow them."""
    if (length := max(script.length for script in scripts)) > capacity.ctx:
        raise OptionError(
            f"--agents {len(scripts)} needs a context of {length} tokens, and it is {capacity.ctx}."
        )


def measure(submit: Submit, vocab: int, scripts: Sequence[Script]) -> AgentRun:
    """Prefill the agents' histories, and then time all of their turns together."""
    agents = [_Agent(submit, vocab, script) for script in scripts]
    drain([submit_chat(submit, agent.tokens, max_tokens=1, seed=0) for agent in agents])

    async def work_together() -> list[list[_ReplyTimes]]:
        return await asyncio.gather(*(agent.work() for agent in agents))

    replies = [reply for episode in asyncio.run(work_together()) for reply in episode]
    ttfts = [reply.sampled_at[0] - reply.began for reply in replies]
    gaps = [later - earlier for reply in replies for earlier, later in pairwise(reply.sampled_at)]
    seconds = max(each.sampled_at[-1] for each in replies) - min(each.began for each in replies)
    return AgentRun(
        agents=len(scripts),
        ttft_p50_s=_percentile(ttfts, 50),
        ttft_p95_s=_percentile(ttfts, 95),
        itl_p99_s=_percentile(gaps, 99),
        output_tok_s=sum(len(reply.sampled_at) for reply in replies) / seconds,
    )


class _Agent:
    """One agent's conversation, which grows as it follows its script."""

    def __init__(self, submit: Submit, vocab: int, script: Script) -> None:
        self._submit = submit
        self._ids = range(vocab)
        self._script = script
        self._rng = random.Random(script.number)
        self.tokens = new_history(self._rng, vocab, script.history)

    async def work(self) -> list[_ReplyTimes]:
        replies, seed = [], self._script.number
        for result, reply in self._script.turns:
            computed = len(self.tokens) - 1  # a reply's last token was never an input
            prompt = self.tokens + self._rng.choices(self._ids, k=result)
            began = time.perf_counter()
            with submit_chat(self._submit, prompt, max_tokens=reply, seed=seed) as generation:
                self.tokens = prompt + [token.id async for token in generation]
            check_cached(generation, computed)
            replies.append(_ReplyTimes(began, generation.sampled_at))
        return replies


def _length(rng: random.Random, bounds: tuple[int, int]) -> int:
    """Pick a log-uniform length, since most of what agents read and write is short."""
    least, most = bounds
    return round(math.exp(rng.uniform(math.log(least), math.log(most))))


def _percentile(values: Sequence[float], percent: int) -> float:
    return quantiles(values, n=100, method="inclusive")[percent - 1]
