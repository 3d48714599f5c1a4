"""Probes: requests whose tokens and log-probabilities are known from when they ran alone.

No near-tie may part two runs of a probe, so the model does not choose its tokens:

- Half are so hot that the seed's noise chooses. That is keyed by position, so a lost or repeated
  token shows at once, and a model drafter is right even if its weights are random.
- A bias makes the others repeat one token, which the n-gram drafter drafts.

The log-probabilities come before the temperature and the bias, so they check the KV cache.

A probe that shares a large step with other prompts is rounded otherwise than alone, and a deep
model with random weights magnifies that. So the limits rise with the error of rounding alone, which
is measured first, with no cache and no other request. On such a model they are too wide to check
the KV cache, unless the soak has `--same-bits`.
"""

import math
import random
import statistics
import threading
from collections.abc import Callable
from dataclasses import dataclass

from soak_client import Answer, Client, Failure, Table

# The limits for low precision in tests/data/README.md, on an error relative to the logits' spread.
MEDIAN_LIMIT, P95_LIMIT = 0.07, 0.15
ROUNDING_MARGIN = 1.5  # over the measured error of rounding
SMALL_STEP, SCORED_TOKENS = 64, 600  # the second is enough for all the kernels of large steps
PROBE_TOKENS, REPEATED_TOKEN, HOT = 24, 300, 1e6
ROUTE = "/v1/completions"


@dataclass(frozen=True)
class Probe:
    request: dict
    tokens: list[str]
    tables: list[Table]


def distance(first: Table, second: Table) -> float:
    """The RMS difference. A token that one table lacks is put just below its twenty best."""
    floors = [sorted(table.values(), reverse=True)[:20][-1] for table in (first, second)]
    gaps = [first.get(name, floors[0]) - second.get(name, floors[1]) for name in first | second]
    return math.sqrt(statistics.fmean(gap**2 for gap in gaps))


def quantiles(errors: list[float]) -> tuple[float, float]:
    """The median and the 95th percentile."""
    errors = sorted(errors) or [math.nan]
    return errors[len(errors) // 2], errors[len(errors) * 95 // 100]


class Probes:
    """Takes the probes, and compares later answers. With `same_bits`, no digit may differ."""

    def __init__(self, client: Client, same_bits: bool) -> None:
        self.all: list[Probe] = []
        self._client, self._same_bits = client, same_bits
        self._spread = self._unrelated = math.nan
        self._rounding = (0.0, 0.0)  # the median and the 95th percentile of its error
        self._lock = threading.Lock()
        self._errors: list[float] = []
        self._worst = 0.0  # median error of one answer, which the quantiles of all could hide

    @property
    def hot(self) -> list[Probe]:
        return self.all[::2]

    def take(self, count: int, prompt: Callable[[], list[int]], random_ids: list[int]) -> None:
        for number in range(count):
            request = {"prompt": prompt(), "max_tokens": PROBE_TOKENS, "ignore_eos": True}
            request |= {"logprobs": 20, "temperature": HOT, "seed": number}
            if number % 2:
                request |= {"temperature": 0, "logit_bias": {REPEATED_TOKEN: 100}}
            answer = self._client.ask(ROUTE, request)
            self.all.append(Probe(request, answer.tokens, answer.tables))
        # Random tokens are a fair sample of the vocabulary, so their scores spread as logits do.
        large, small = self._scored(random_ids), self._scored(random_ids[:SMALL_STEP])
        self._spread = statistics.stdev(large["token_logprobs"][1:])
        pairs = zip(small["top_logprobs"][1:], large["top_logprobs"][1:], strict=False)
        self._rounding = quantiles([distance(*pair) / self._spread for pair in pairs])
        first, *others = self.all
        self._unrelated = min(statistics.median(self._against(first, o.tables)) for o in others)

    def pick(self, rng: random.Random) -> Probe:
        """Some come seldom, so that their state has left the pool for host memory or the disk."""
        return rng.choices(self.all, [1 / rank for rank in range(1, len(self.all) + 1)])[0]

    def compare(self, probe: Probe, answer: Answer) -> None:
        """Check that an answer is the probe's own, or if it is not whole, the start of that."""
        tokens, tables = answer.tokens, answer.tables
        if tokens != (probe.tokens if answer.whole else probe.tokens[: len(tokens)]):
            raise Failure(f"A probe's tokens were {probe.tokens}, and now are {tokens}.")
        errors = self._against(probe, tables)
        same_bits = tables == probe.tables[: len(tables)]
        if self._same_bits and not same_bits:
            raise Failure(f"A probe's log-probabilities have changed, by {errors}.")
        self._client.count("probe tokens", len(tokens))
        if answer.whole:
            self._client.count("probes")
            self._client.count("probes with the same bits", same_bits)
        with self._lock:
            self._errors += errors
            if answer.whole:
                self._worst = max(self._worst, statistics.median(errors))

    def problems(self) -> list[str]:
        median_limit, p95_limit = self._limits()
        if median_limit > 0.75 * self._unrelated and median_limit > MEDIAN_LIMIT:
            return ["Rounding moves this model too far to tell a wrong answer. Pass --same-bits."]
        within = self._worst <= median_limit and quantiles(self._errors)[1] <= p95_limit
        return [] if within else ["The probes' errors are beyond the limits."]

    def report(self) -> str:
        (median, p95), (median_limit, p95_limit) = quantiles(self._errors), self._limits()
        return (
            f"probe error: median {median:.4f}, of the worst answer {self._worst:.4f} "
            f"(limit {median_limit:.2f}), 95th percentile {p95:.4f} (limit {p95_limit:.2f}); "
            f"rounding alone gives {self._rounding[0]:.4f} and {self._rounding[1]:.4f}; "
            f"another prompt's answer would have {self._unrelated:.2f} or more"
        )

    def _limits(self) -> tuple[float, float]:
        median, p95 = (ROUNDING_MARGIN * error for error in self._rounding)
        return max(MEDIAN_LIMIT, median), max(P95_LIMIT, p95)

    def _scored(self, prompt: list[int]) -> dict:
        scoring = {"prompt": prompt, "echo": True, "logprobs": 20, "max_tokens": 0}
        (choice,) = self._client.ask(ROUTE, scoring).choices
        return choice["logprobs"]

    def _against(self, probe: Probe, tables: list[Table]) -> list[float]:
        return [distance(*pair) / self._spread for pair in zip(probe.tables, tables, strict=False)]
