"""Probes: requests whose tokens and log-probabilities are known from when they ran alone.

No near-tie may part two runs of a probe, so the model does not choose its tokens:

- Half are so hot that the seed's noise chooses. That is keyed by position, so a lost or repeated
  token shows at once, and a model drafter is right even if its weights are random.
- A bias makes the others repeat one token, which the n-gram drafter drafts.

The log-probabilities come before the temperature and the bias, so they check the KV cache.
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


class Probes:
    """Takes the probes, and compares later answers. With `same_bits`, no digit may differ."""

    def __init__(self, client: Client, same_bits: bool) -> None:
        self.all: list[Probe] = []
        self._client, self._same_bits = client, same_bits
        self._spread = self._unrelated = math.nan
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
        scoring = {"prompt": random_ids, "echo": True, "logprobs": 0, "max_tokens": 0}
        (choice,) = self._client.ask(ROUTE, scoring).choices
        self._spread = statistics.stdev(choice["logprobs"]["token_logprobs"][1:])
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
        within = self._worst <= MEDIAN_LIMIT and self._quantiles()[1] <= P95_LIMIT
        return [] if within else ["The probes' errors are beyond the limits."]

    def report(self) -> str:
        median, p95 = self._quantiles()
        return (
            f"probe error: median {median:.4f}, of the worst answer {self._worst:.4f} "
            f"(limit {MEDIAN_LIMIT}), 95th percentile {p95:.4f} (limit {P95_LIMIT}); "
            f"another prompt's answer would have {self._unrelated:.2f} or more"
        )

    def _against(self, probe: Probe, tables: list[Table]) -> list[float]:
        return [distance(*pair) / self._spread for pair in zip(probe.tables, tables, strict=False)]

    def _quantiles(self) -> tuple[float, float]:
        errors = sorted(self._errors) or [math.nan]
        return errors[len(errors) // 2], errors[len(errors) * 95 // 100]
