"""What one sequence could draft, and how likely each draft is to be accepted.

Drafts are judged against the tokens that follow, whether or not a step verified them. So a source
earns its place in a step before it has cost anything.
"""

from collections.abc import Iterable, Sequence
from itertools import accumulate, takewhile
from operator import mul

from finback.core.batch import LAST_PROPOSED, MAX_DRAFTS, Span
from finback.engine.speculation.settings import Speculation

DECAY = 0.95  # each new trial multiplies the weight of earlier ones by this
# These bound the tokens between two trials of a paused model drafter.
MIN_PROBE_GAP = 2
MAX_PROBE_GAP = 256


class _AcceptRates:
    """A moving average of how often a draft was right, by how many were right just before it."""

    def __init__(self, priors: Iterable[float]) -> None:
        self.rates = list(priors)
        self._trials = [1.0] * len(self.rates)

    def record(self, streak: int, right: bool) -> None:
        trials = self._trials[streak] = DECAY * self._trials[streak] + 1
        outcome = 1.0 if right else 0.0
        self.rates[streak] += (outcome - self.rates[streak]) / trials


class DraftState:
    """One sequence's two sources of drafts, and the acceptance rates that each has shown.

    The host drafter, an n-gram lookup, drafts on demand. The model drafter runs on the last
    stage, and its drafts come back with a step's result as a *proposal*. A list of `accept_probs`
    has, for each draft, the probability that it and all before it are accepted.
    """

    def __init__(self, tokens: list[int], settings: Speculation) -> None:
        self.settings = settings
        self._host_drafter = settings.host_drafter(tokens)
        self._host_draft: Sequence[int] = ()  # the host drafter's next token, if it has one
        self._streak = 0  # how many consecutive host drafts have been right
        self._host_rates = _AcceptRates(streak / (streak + 2) for streak in range(MAX_DRAFTS + 1))
        self._proposal: Sequence[int] = ()  # the model drafter's latest drafts
        self._judged = 0  # how many of them are judged; a wrong one settles all
        self._proposal_rates = _AcceptRates([0.5] * settings.proposed)
        self._probe_gap = MIN_PROBE_GAP
        self._until_probe = 0

    @property
    def probe_due(self) -> bool:
        """Whether enough tokens have passed to try a paused model drafter again."""
        return self._until_probe <= 0

    def host_accept_probs(self, count: int = MAX_DRAFTS) -> list[float]:
        """The `accept_probs` of the host drafter's next `count` drafts. Empty if it has none."""
        if not self._host_draft:
            return []
        rates = self._host_rates.rates
        streaks = range(self._streak, self._streak + count)
        return list(accumulate((rates[min(streak, MAX_DRAFTS)] for streak in streaks), mul))

    def proposal_accept_probs(self) -> list[float]:
        """The `accept_probs` of a fresh proposal from the model drafter."""
        return list(accumulate(self._proposal_rates.rates, mul))

    def offer(self) -> tuple[Sequence[int], list[float]]:
        """The better source's drafts to follow the tokens so far, and their `accept_probs`."""
        host_probs = self.host_accept_probs()
        if self._proposal and not self._judged:
            proposed = self.proposal_accept_probs()[: len(self._proposal)]
            if sum(proposed) > sum(host_probs):
                return self._proposal, proposed
        drafts = self._host_drafter.draft(MAX_DRAFTS) if host_probs else ()
        return drafts, host_probs[: len(drafts)]

    def offer_behind(self, unread: Span) -> tuple[Sequence[int], list[float]]:
        """The better source's drafts to follow what `unread` yields, and their `accept_probs`.

        The host drafter's are right only if it is also right about every token of `unread`.
        """
        drafts: Sequence[int] = ()
        probs: list[float] = []
        if self._host_draft:
            text = self._host_drafter.draft(unread.num_samples + MAX_DRAFTS)
            drafted = unread.drafted
            if LAST_PROPOSED in drafted:
                drafted = self._proposal[: len(drafted)]
            # If it is right, the span accepts the drafts that agree with it and samples one more.
            pairs = zip(drafted, text, strict=False)
            skipped = 1 + len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
            drafts = text[skipped : skipped + MAX_DRAFTS]
            probs = self.host_accept_probs(skipped + len(drafts))[skipped:]
        proposed = self.proposal_accept_probs() if unread.propose else []
        if sum(proposed) > sum(probs):
            return [LAST_PROPOSED] * len(proposed), proposed
        return drafts, probs

    def observe(self, token: int, *, same_edit: bool) -> None:
        """Judge both sources' drafts against `token`, which the sequence has just accepted.

        `same_edit` says whether the logits edit is unchanged after it. A change discards the rest
        of a verification, so the draft then counts as wrong.
        """
        right = same_edit and token in self._host_draft
        if self._host_draft:
            self._host_rates.record(self._streak, right)
        self._streak = min(self._streak + 1, MAX_DRAFTS) if right else 0
        self._host_draft = self._host_drafter.draft(1)

        self._until_probe -= 1
        if self._judged < len(self._proposal):
            right = same_edit and token == self._proposal[self._judged]
            self._proposal_rates.record(self._judged, right)
            if not self._judged:
                gap = self._probe_gap // 2 if right else self._probe_gap * 3
                self._until_probe = self._probe_gap = min(max(gap, MIN_PROBE_GAP), MAX_PROBE_GAP)
            self._judged = self._judged + 1 if right else len(self._proposal)

    def note_proposal_planned(self, *, probing: bool) -> None:
        """Restart the wait for the next probe, since a planned step will run the model drafter."""
        if not probing:
            self._probe_gap = MIN_PROBE_GAP
        self._until_probe = self._probe_gap + 1

    def set_proposal(self, proposal: Sequence[int]) -> None:
        """Store the model drafter's drafts, which follow the tokens so far."""
        self._proposal, self._judged = proposal[: self.settings.proposed], 0
