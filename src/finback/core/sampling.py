"""How the next token is sampled, and what comes back with it."""

import math
import operator
from dataclasses import dataclass
from typing import Protocol

from finback.core.errors import RequestError

MAX_LOGPROBS = 20
_MAX_TOP_K = 2**30  # beyond any vocabulary, and within a kernel's integers


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """A request's sampling parameters.

    Filters apply after temperature: top-k, then top-p among those left, then min-p. A sample
    depends only on the logits, the seed and the position, so a replay repeats it.
    """

    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0  # any integer; taken modulo 2**64
    logprobs: int | None = None  # how many alternatives to report beside the chosen token

    def __post_init__(self) -> None:
        # Only Python's own integers, in range, are safe: a step that fails ends every request.
        object.__setattr__(self, "top_k", min(whole_number("top_k", self.top_k), _MAX_TOP_K))
        object.__setattr__(self, "seed", whole_number("seed", self.seed) % 2**64)
        if self.logprobs is not None:
            object.__setattr__(self, "logprobs", whole_number("logprobs", self.logprobs))
        if not (math.isfinite(self.temperature) and self.temperature >= 0):
            raise RequestError(f"temperature must be 0 or more, not {self.temperature}")
        if self.top_k < 0:
            raise RequestError(f"top_k must be 0 (off) or more, not {self.top_k}")
        if not 0 <= self.top_p <= 1:
            raise RequestError(f"top_p must be between 0 and 1, not {self.top_p}")
        if not 0 <= self.min_p <= 1:
            raise RequestError(f"min_p must be between 0 and 1, not {self.min_p}")
        if self.logprobs is not None and not 0 <= self.logprobs <= MAX_LOGPROBS:
            raise RequestError(
                f"logprobs must be between 0 and {MAX_LOGPROBS}, not {self.logprobs}"
            )


class Constraint(Protocol):
    """A mask on the tokens that a request may sample, as for structured output.

    It runs on the engine's thread, so it must be quick.
    """

    def allowed(self) -> bytes | None:
        """Return a mask in which bit i % 8 of byte i // 8 allows token i, or None to allow any."""

    def advance(self, token: int) -> None:
        """Take in a sampled token. The engine calls this once for each."""


@dataclass(frozen=True)
class Token:
    """A sampled token. Log-probabilities are the model's own, before temperature and filters."""

    id: int
    logprob: float | None = None
    alternatives: tuple[tuple[int, float], ...] = ()  # (id, log-probability), likeliest first


def whole_number(name: str, value: int) -> int:
    """Return `value` as a Python integer, or raise a `RequestError` that names the option."""
    try:
        return operator.index(value)
    except TypeError:
        raise RequestError(f"{name} must be a whole number, not {value!r}") from None
