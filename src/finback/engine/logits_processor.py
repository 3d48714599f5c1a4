"""Turns a request's biases, penalties and constraint into a `LogitsEdit` for each sample."""

import math
import operator
from collections.abc import Collection, Iterable, Mapping

import numpy as np
from numpy.typing import ArrayLike

from finback.core.batch import MAX_REPETITION_PENALTY, MIN_REPETITION_PENALTY, LogitsEdit
from finback.core.errors import RequestError
from finback.core.sampling import Constraint, whole_number

MAX_BIAS = 100
MAX_PENALTY = 2


class LogitsProcessor:
    """One request's logit bias, penalties, least length and constraint, kept on the host.

    The presence and frequency penalties count only generated tokens. The repetition penalty also
    counts the prompt's. `end_tokens` are forbidden in the first `min_tokens` samples.
    """

    def __init__(
        self,
        *,
        logit_bias: Mapping[int, float] | None = None,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        repetition_penalty: float = 1.0,
        min_tokens: int = 0,
        end_tokens: Collection[int] = (),
        constraint: Constraint | None = None,
        vocab: int,
    ) -> None:
        self._bias = {
            _token("logit_bias", token, vocab): _bounded("A logit_bias", bias, -MAX_BIAS, MAX_BIAS)
            for token, bias in (logit_bias or {}).items()
        }
        self._presence = _bounded("presence_penalty", presence_penalty, -MAX_PENALTY, MAX_PENALTY)
        self._frequency = _bounded(
            "frequency_penalty", frequency_penalty, -MAX_PENALTY, MAX_PENALTY
        )
        self._repetition = _bounded(
            "repetition_penalty", repetition_penalty, MIN_REPETITION_PENALTY, MAX_REPETITION_PENALTY
        )
        self._tokens_owed = whole_number("min_tokens", min_tokens)
        if self._tokens_owed < 0:
            raise RequestError(f"min_tokens must be 0 or more, not {min_tokens}")
        self._constraint = constraint
        self._vocab = vocab
        self._mask_bytes = math.ceil(vocab / 8)
        self._seen: set[int] = set()
        self._repeated = None if self._repetition == 1 else bytearray(self._mask_bytes)
        self._end_bits = 0
        if self._tokens_owed:
            self._end_bits = int.from_bytes(self._mask(list(end_tokens)), "little")

    @property
    def follows_tokens(self) -> bool:
        """Whether the edit depends on the last token, so that the next step must wait for it."""
        counts = self._presence or self._frequency or self._repeated or self._tokens_owed
        return bool(counts) or self._constraint is not None

    def read_prompt(self, prompt: ArrayLike) -> None:
        """Note the prompt's tokens for the repetition penalty, before the first edit."""
        if self._repeated is not None:
            self._repeated = bytearray(self._mask(prompt))

    def advance(self, token: int) -> None:
        """Update the penalties, the length and the constraint with a sampled token."""
        if self._presence or self._frequency:
            penalty = self._frequency
            if token not in self._seen:
                penalty += self._presence
            self._bias[token] = self._bias.get(token, 0.0) - penalty
            self._seen.add(token)
        if self._repeated is not None:
            self._repeated[token // 8] |= 1 << token % 8
        self._tokens_owed = max(self._tokens_owed - 1, 0)
        if self._constraint is not None:
            self._constraint.advance(token)

    def logits_edit(self) -> LogitsEdit | None:
        """The edit for the next sample, or None if the logits stay as they are."""
        allowed = self._allowed()
        repeated = None if self._repeated is None else bytes(self._repeated)
        if not (self._bias or allowed or repeated):
            return None
        return LogitsEdit(dict(self._bias), allowed, repeated, self._repetition)

    def _allowed(self) -> bytes | None:
        constrained = None if self._constraint is None else self._constraint.allowed()
        if constrained is None and not self._tokens_owed:
            return None
        bits = (1 << self._vocab) - 1
        if constrained is not None:
            bits &= int.from_bytes(constrained[: self._mask_bytes], "little")
        if not bits:
            raise RequestError("The constraint on the output allows no token.")
        # A constraint that leaves nothing but the end outranks `min_tokens`.
        if self._tokens_owed and bits & ~self._end_bits:
            bits &= ~self._end_bits
        return bits.to_bytes(self._mask_bytes, "little")

    def _mask(self, tokens: ArrayLike) -> bytes:
        present = np.zeros(self._vocab, bool)
        present[np.asarray(tokens, np.intp)] = True
        return np.packbits(present, bitorder="little").tobytes()


def checked_stop_tokens(tokens: Iterable[int], vocab: int) -> frozenset[int]:
    """Return a request's `stop_token_ids` as a set, or raise a `RequestError` that names one."""
    if not isinstance(tokens, Iterable):
        raise RequestError(f"stop_token_ids must be a list of token ids, not {tokens!r:.40}")
    return frozenset(_token("stop_token_ids", token, vocab) for token in tokens)


def _bounded(name: str, value: float, low: float, high: float) -> float:
    if not low <= value <= high:
        raise RequestError(f"{name} must be between {low} and {high}, not {value}")
    return float(value)


def _token(name: str, token: int, vocab: int) -> int:
    if not (hasattr(token, "__index__") and 0 <= token < vocab):
        raise RequestError(f"{name} names {token!r:.40}, and ids run from 0 to {vocab - 1}")
    return operator.index(token)
