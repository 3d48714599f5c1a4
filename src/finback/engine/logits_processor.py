"""Turns a request's biases, penalties and constraint into a `LogitsEdit` for each sample."""

import math
import operator
from collections.abc import Mapping

from finback.core.batch import LogitsEdit
from finback.core.errors import RequestError
from finback.core.sampling import Constraint

MAX_BIAS = 100
MAX_PENALTY = 2


class LogitsProcessor:
    """One request's logit bias, penalties and structured output constraint, kept on the host.

    The penalties count only generated tokens, and not the prompt's.
    """

    def __init__(
        self,
        *,
        logit_bias: Mapping[int, float] | None = None,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        constraint: Constraint | None = None,
        vocab: int,
    ) -> None:
        self._bias = {
            _token(token, vocab): _bounded("A logit_bias", bias, MAX_BIAS)
            for token, bias in (logit_bias or {}).items()
        }
        self._presence = _bounded("presence_penalty", presence_penalty, MAX_PENALTY)
        self._frequency = _bounded("frequency_penalty", frequency_penalty, MAX_PENALTY)
        self._constraint = constraint
        self._vocab = vocab
        self._seen: set[int] = set()

    @property
    def follows_tokens(self) -> bool:
        """Whether the edit depends on the last token, so that the next step must wait for it."""
        return bool(self._presence or self._frequency) or self._constraint is not None

    def advance(self, token: int) -> None:
        """Update the penalties and the constraint with a sampled token."""
        if self._presence or self._frequency:
            penalty = self._frequency
            if token not in self._seen:
                penalty += self._presence
            self._bias[token] = self._bias.get(token, 0.0) - penalty
            self._seen.add(token)
        if self._constraint is not None:
            self._constraint.advance(token)

    def logits_edit(self) -> LogitsEdit | None:
        """The edit for the next sample, or None if the logits stay as they are."""
        allowed = None if self._constraint is None else self._constraint.allowed()
        if allowed is not None:
            size = math.ceil(self._vocab / 8)
            bits = int.from_bytes(allowed[:size], "little") & ((1 << self._vocab) - 1)
            if not bits:
                raise RequestError("The constraint on the output allows no token.")
            allowed = bits.to_bytes(size, "little")
        return LogitsEdit(dict(self._bias), allowed) if self._bias or allowed else None


def _bounded(name: str, value: float, bound: float) -> float:
    if not -bound <= value <= bound:
        raise RequestError(f"{name} must be between {-bound} and {bound}, not {value}")
    return float(value)


def _token(token: int, vocab: int) -> int:
    if not (hasattr(token, "__index__") and 0 <= token < vocab):
        raise RequestError(f"logit_bias names {token!r:.40}, and ids run from 0 to {vocab - 1}")
    return operator.index(token)
