"""What one sequence could draft, and how likely each draft is to be accepted.

Drafts are judged against the tokens that follow, whether or not a step verified them. So a source
earns its place in a step before it has cost anything.
"""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from operator import mul

from finback.core.batch import MAX_DRAFTS
from finback.engine.speculation.settings import Speculation

MEMORY = 0.95  # of earlier trials, at each new one
PROBE_GAPS = (2, 256)  # the fewest and most tokens between trials of a paused drafter


class _Rates:
    """How often a draft was right, by how many were right just before it."""

    def __init__(self, priors: Iterable[float]) -> None:
        self.chances = list(priors)
        self._trials = [1.0] * len(self.chances)

    def record(self, streak: int, right: bool) -> None:
        trials = self._trials[streak] = MEMORY * self._trials[streak] + 1
        self.chances[streak] += (right - self.chances[streak]) / trials


class DraftState:
    """A list of *chances* has, for each draft, the probability that all up to it are accepted."""

    def __init__(self, tokens: list[int], settings: Speculation) -> None:
        self.settings = settings
        self._host_drafter = settings.host_drafter(tokens)
        self._guess: Sequence[int] = ()  # the next token, if the guesser has a view
        self._streak = 0
        self._guessed = _Rates(streak / (streak + 2) for streak in range(MAX_DRAFTS + 1))
        self._proposal: Sequence[int] = ()  # the model drafter's latest, until one is wrong
        self._judged = 0  # of its drafts
        self._proposed = _Rates([0.5] * settings.proposed)
        self._probe_gap = PROBE_GAPS[0]
        self._until_probe = 0

    @property
    def probe_due(self) -> bool:
        return self._until_probe <= 0

    def guess_chances(self) -> list[float]:
        if not self._guess:
            return []
        rates = self._guessed.chances
        return list(accumulate((rates[self._streak :] + rates[-1:] * self._streak)[:-1], mul))

    def proposal_chances(self) -> list[float]:
        return list(accumulate(self._proposed.chances, mul))

    def offer(self) -> tuple[Sequence[int], list[float]]:
        """The better source's drafts to follow the tokens so far, and their chances."""
        guessed = self.guess_chances()
        if self._proposal and not self._judged:
            proposed = self.proposal_chances()[: len(self._proposal)]
            if sum(proposed) > sum(guessed):
                return self._proposal, proposed
        drafts = self._host_drafter.guess(MAX_DRAFTS) if guessed else ()
        return drafts, guessed[: len(drafts)]

    def saw(self, token: int, *, steady: bool) -> None:
        """The sequence's newest. Unless its steering stayed `steady`, a draft of it was no use."""
        right = steady and token in self._guess
        if self._guess:
            self._guessed.record(self._streak, right)
        self._streak = min(self._streak + 1, MAX_DRAFTS) if right else 0
        self._guess = self._host_drafter.guess(1)

        self._until_probe -= 1
        if self._judged < len(self._proposal):
            right = steady and token == self._proposal[self._judged]
            self._proposed.record(self._judged, right)
            if not self._judged:
                least, most = PROBE_GAPS
                gap = self._probe_gap // 2 if right else self._probe_gap * 3
                self._until_probe = self._probe_gap = min(max(gap, least), most)
            self._judged = self._judged + 1 if right else len(self._proposal)

    def ask(self, *, probing: bool) -> None:
        """A step has been planned that proposes drafts for it."""
        if not probing:
            self._probe_gap = PROBE_GAPS[0]
        self._until_probe = self._probe_gap + 1

    def take(self, proposal: Sequence[int]) -> None:
        """Drafts to follow the tokens so far."""
        self._proposal, self._judged = proposal[: self.settings.proposed], 0
