"""How an engine speculates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from finback.engine.speculation.ngram import NgramDrafter


class HostDrafter(Protocol):
    """Drafts for one sequence on the engine's thread. Asked after each token, so must be quick."""

    def draft(self, count: int) -> Sequence[int]:
        """Up to `count` tokens that may follow those that the sequence has now."""


@dataclass(frozen=True, kw_only=True)
class Speculation:
    # Makes a sequence's drafter from its list of tokens, which grows.
    host_drafter: Callable[[list[int]], HostDrafter] = NgramDrafter
    proposed: int = 0  # drafts that the last stage's drafter makes at a time; 0 without one
    forced: int | None = None  # for measurements: verify so many drafts, whatever that costs
