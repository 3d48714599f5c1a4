"""The settings of speculative decoding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from finback.engine.speculation.ngram import NgramDrafter


class HostDrafter(Protocol):
    """A source of drafts for one sequence, which runs on the engine's thread.

    It is asked after each token, so it must be quick.
    """

    def draft(self, count: int) -> Sequence[int]:
        """Return up to `count` tokens that may follow those that the sequence has now."""


@dataclass(frozen=True, kw_only=True)
class Speculation:
    """Which drafters an engine uses. An engine that is given none does not speculate."""

    # Makes a sequence's drafter from its list of tokens, which grows.
    host_drafter: Callable[[list[int]], HostDrafter] = NgramDrafter
    proposed: int = 0  # drafts that the last stage's drafter makes at a time; 0 without one
    forced: int | None = None  # for measurements: verify so many drafts, whatever that costs
