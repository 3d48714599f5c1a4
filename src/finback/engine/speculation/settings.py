"""The settings of speculative decoding."""

from dataclasses import dataclass

from finback.engine.speculation.ngram import NgramDrafter


@dataclass(frozen=True, kw_only=True)
class Speculation:
    """Which drafters an engine uses. An engine that is given none does not speculate."""

    proposed: int = 0  # drafts that the last stage's drafter makes at a time; 0 without one

    def host_drafter(self, tokens: list[int]) -> NgramDrafter:
        """Make the drafter that the engine's thread asks after each token of a growing list."""
        return NgramDrafter(tokens)
