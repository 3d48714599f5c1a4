"""Chooses the drafts of a decode step: those with which it yields the most tokens a second.

A step is planned while the one before is unread. That costs the model drafter nothing, since the
stage fills in its proposal. But the host drafter must then be right about the unread tokens too. So
while its drafts look worth more than overlap scheduling, all decodes wait for the read together.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from finback.core.batch import (
    BATCH_INVARIANT_TOKENS,
    MAX_DRAFTS,
    MAX_GRAPH_TOKENS,
    MAX_PROPOSING,
    Batch,
)
from finback.engine.sequence import Sequence
from finback.engine.speculation.costs import StepCosts
from finback.engine.speculation.draft_state import DraftState

MIN_GAIN = 1.05  # the least speed-up that is worth the risk of a wrong estimate
WAIT_COST = 1.08  # how much longer a step takes when it is launched only after the last is read
# No drafter is expected to do better, so a probe is pointless where this would not pay.
BEST_ACCEPT_PROBS = [0.9**draft for draft in range(1, MAX_DRAFTS + 1)]

AcceptProbs = Mapping[Sequence, list[float]]


@dataclass(frozen=True)
class DraftPlan:
    """The drafts that a step verifies, and the sequences for which it runs the model drafter."""

    drafts: Mapping[Sequence, list[int]] = field(default_factory=dict)
    proposing: frozenset[Sequence] = frozenset()


class DraftController:
    """The policy of speculative decoding, which weighs acceptance against measured step costs."""

    def __init__(self, chunk: int) -> None:
        self._chunk = chunk
        self._costs = StepCosts()

    def record(self, batch: Batch, seconds: float) -> None:
        """Note the wall time that the engine spent on a decode step."""
        drafts = sum(span.drafts for span in batch)
        proposing = any(span.propose for span in batch)
        self._costs.record(len(batch), drafts, proposing, max(seconds, 1e-9))

    def plan(self, decodes: list[Sequence]) -> DraftPlan | None:
        """Choose the drafts for a step that holds `decodes` and nothing else.

        Returns None if a step in flight must be read first.
        """
        # A step with drafts stays small and batch invariant, so they change no answer.
        room = min(BATCH_INVARIANT_TOKENS, MAX_GRAPH_TOKENS, self._chunk) - len(decodes)
        draft_states = {
            each: each.draft_state for each in decodes if each.draft_state and each.max_drafts > 0
        }
        if room <= 0 or not draft_states:
            return DraftPlan()
        return self._choose(decodes, draft_states, room)

    def _choose(
        self, decodes: list[Sequence], draft_states: Mapping[Sequence, DraftState], room: int
    ) -> DraftPlan | None:
        """Choose up to `room` drafts among the sequences that can draft, as `plan` describes."""
        num_seqs = len(decodes)
        if not self._costs.knows(num_seqs):
            return DraftPlan()

        proposing, probing = self._proposers(draft_states, num_seqs, room)
        offers = {each: offer(each, draft_state) for each, draft_state in draft_states.items()}
        accept_probs = {each: probs for each, (_, probs) in offers.items()}
        speed, counts = self._allot(accept_probs, num_seqs, room, bool(proposing))
        if any(each.progress.unread for each in draft_states):
            expected = {
                each: _expected_accept_probs(each, draft_state)
                for each, draft_state in draft_states.items()
            }
            later_speed, later_counts = self._allot(expected, num_seqs, room, bool(proposing))
            if later_counts and later_speed > speed * WAIT_COST:
                return None
        # A verification in flight may be about to show that drafts cost more than is assumed.
        measured = self._costs.measured(num_seqs, sum(counts.values()), bool(proposing))
        if counts and not measured and any(each.progress.verifying for each in decodes):
            return None
        drafts = {each: offers[each][0][:count] for each, count in counts.items()}
        for each in proposing:
            draft_states[each].note_proposal_planned(probing=probing)
        return DraftPlan(drafts, frozenset(proposing))

    def _proposers(
        self, draft_states: Mapping[Sequence, DraftState], num_seqs: int, room: int
    ) -> tuple[list[Sequence], bool]:
        """Choose the sequences for which the model drafter runs in this step.

        Also returns whether this is only a probe, to see whether a paused drafter has got better.
        """
        accept_probs: dict[Sequence, list[float]] = {}
        for each, draft_state in draft_states.items():
            proposed = draft_state.proposal_accept_probs()
            if proposed and len(accept_probs) < MAX_PROPOSING:
                accept_probs[each] = proposed
        if not any(
            sum(accept_probs[each]) > sum(draft_states[each].host_accept_probs())
            for each in accept_probs
        ):
            return [], False
        if self._allot(accept_probs, num_seqs, room, True)[0] > MIN_GAIN:
            return list(accept_probs), False
        if any(draft_states[each].probe_due for each in accept_probs):
            best_case = {
                each: BEST_ACCEPT_PROBS[: len(accept_probs[each])] for each in accept_probs
            }
            if self._allot(best_case, num_seqs, room, True)[0] > MIN_GAIN:
                return list(accept_probs), True
        return [], False

    def _allot(
        self, accept_probs: AcceptProbs, num_seqs: int, room: int, proposing: bool
    ) -> tuple[float, dict[Sequence, int]]:
        """Divide up to `room` drafts among the sequences, the likeliest to be accepted first.

        Returns the best expected speed relative to plain decoding, and the number of drafts that
        each sequence gets for it.
        """
        likeliest = [
            (accept_prob, each)
            for each in accept_probs
            for accept_prob in accept_probs[each][: each.max_drafts]
        ]
        likeliest.sort(key=lambda pair: -pair[0])
        best = 1 / self._costs.relative(num_seqs, 0, proposing)
        taken = 0
        tokens = 1.0  # expected from the step, for each sequence
        for drafts, (accept_prob, _) in enumerate(likeliest[:room], start=1):
            tokens += accept_prob / num_seqs
            speed = tokens / self._costs.relative(num_seqs, drafts, proposing)
            # Drafts that add hardly a token are not taken on the word of a noisy measurement.
            if tokens > MIN_GAIN and speed > best * (1 if taken else MIN_GAIN):
                best, taken = speed, drafts
        counts: dict[Sequence, int] = {}
        for _, each in likeliest[:taken]:
            counts[each] = counts.get(each, 0) + 1
        return best, counts


def offer(sequence: Sequence, draft_state: DraftState) -> tuple[list[int], list[float]]:
    """The drafts that a sequence's next span could have now, and their `accept_probs`."""
    unread = sequence.progress.unread
    if unread and sequence.edit_follows_tokens:  # they would stop the next span from running ahead
        return [], []
    drafts, accept_probs = draft_state.offer_behind(unread[-1]) if unread else draft_state.offer()
    return list(drafts), accept_probs


def _expected_accept_probs(sequence: Sequence, draft_state: DraftState) -> list[float]:
    """Estimate `accept_probs` for the drafts that a sequence will have once its step is read."""
    if not sequence.progress.unread:
        return draft_state.offer()[1]
    proposed = draft_state.proposal_accept_probs() if sequence.progress.proposing else []
    return max(draft_state.host_accept_probs(), proposed, key=sum)
