"""How closely two computations of one prompt's logits agree."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

KEPT_COLUMNS = 4096  # of the vocabulary, evenly spaced, which estimate the error well enough

# Rounding alone stays well below these, and unrelated logits are near 1.4.
MAX_MEDIAN_ERROR = 0.25
MAX_P90_ERROR = 0.5


@dataclass(frozen=True)
class Logits:
    """What a comparison needs of a prompt's logits, in a small part of their memory."""

    centred: Tensor  # f32 [tokens, about KEPT_COLUMNS], less each row's mean, which softmax ignores
    best: Tensor  # i64 [tokens]

    @classmethod
    def of(cls, logits: Tensor) -> Self:
        kept = logits[:, :: max(logits.shape[1] // KEPT_COLUMNS, 1)]
        return cls(kept - kept.mean(1, keepdim=True), logits.argmax(1))


@dataclass(frozen=True)
class Agreement:
    """The error at a position is RMS(logits - expected) / RMS(expected)."""

    median: float
    p90: float
    top1: float  # the share of positions with the same likeliest token

    @classmethod
    def between(cls, logits: Logits, expected: Logits) -> Self:
        errors = (logits.centred - expected.centred).norm(dim=1) / expected.centred.norm(dim=1)
        top1 = (logits.best == expected.best).float().mean()
        return cls(float(errors.quantile(0.5)), float(errors.quantile(0.9)), float(top1))

    @property
    def close(self) -> bool:
        """Whether rounding can explain the errors. NaN is not close."""
        return self.median <= MAX_MEDIAN_ERROR and self.p90 <= MAX_P90_ERROR

    def __str__(self) -> str:
        return f"error {self.median:.3f}, p90 {self.p90:.3f}, top-1 {self.top1:.0%}"
