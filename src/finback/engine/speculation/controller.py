"""Chooses the drafts of a decode step: those with which it yields the most tokens a second.

A step with drafts cannot be planned until the step before has been read. So while drafts look
worth it the decodes wait for that together, and otherwise they run ahead as if there were none.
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

MIN_GAIN = 1.05  # that is worth the risk of a wrong estimate
BEST_CHANCES = [0.9**draft for draft in range(1, MAX_DRAFTS + 1)]  # to expect of any drafter

Chances = Mapping[Sequence, list[float]]


@dataclass(frozen=True)
class Drafting:
    """What a step adds to its decodes."""

    drafts: Mapping[Sequence, list[int]] = field(default_factory=dict)
    proposing: frozenset[Sequence] = frozenset()


class Controller:
    def __init__(self, chunk: int) -> None:
        self._chunk = chunk
        self._costs = StepCosts()

    def record(self, batch: Batch, seconds: float) -> None:
        """The wall time that a step took of the engine."""
        if all(len(span.tokens) == 1 + span.drafts and span.sampling for span in batch):
            drafts = sum(span.drafts for span in batch)
            proposing = any(span.propose for span in batch)
            self._costs.record(len(batch), drafts, proposing, max(seconds, 1e-9))

    def plan(self, decodes: list[Sequence]) -> Drafting | None:
        """For a step of these and nothing else. None means to read a step in flight first."""
        if any(each.verifying for each in decodes):
            return None
        streams = len(decodes)
        room = (
            min(
                BATCH_INVARIANT_TOKENS if streams <= BATCH_INVARIANT_TOKENS else MAX_GRAPH_TOKENS,
                self._chunk,
            )
            - streams
        )
        draft_states = {
            each: each.draft_state for each in decodes if each.draft_state and each.max_drafts > 0
        }
        if room <= 0 or not draft_states:
            return Drafting()
        if any(draft_state.settings.forced is not None for draft_state in draft_states.values()):
            return None if any(each.unread for each in decodes) else _forced(draft_states, room)
        if not self._costs.knows(streams):
            return Drafting()

        proposing, probing = self._proposers(draft_states, streams, room)
        if any(each.unread for each in decodes):
            foreseen = {
                each: _foresee(each, draft_state) for each, draft_state in draft_states.items()
            }
            if self._allot(foreseen, streams, room, bool(proposing))[1]:
                return None
            drafts = {}
        else:
            offers = {each: draft_state.offer() for each, draft_state in draft_states.items()}
            chances = {each: offer[1] for each, offer in offers.items()}
            _, counts = self._allot(chances, streams, room, bool(proposing))
            drafts = {each: list(offers[each][0][:count]) for each, count in counts.items()}
        for each in proposing:
            draft_states[each].ask(probing=probing)
        return Drafting(drafts, frozenset(proposing))

    def _proposers(
        self, draft_states: Mapping[Sequence, DraftState], streams: int, room: int
    ) -> tuple[list[Sequence], bool]:
        """For whom the model drafter runs, and whether only to see how it is doing."""
        chances: dict[Sequence, list[float]] = {}
        for each, draft_state in draft_states.items():
            proposed = draft_state.proposal_chances()
            if proposed and len(chances) < MAX_PROPOSING:
                chances[each] = proposed
        if not any(
            sum(chances[each]) > sum(draft_states[each].guess_chances()) for each in chances
        ):
            return [], False
        if self._allot(chances, streams, room, True)[0] > MIN_GAIN:
            return list(chances), False
        if any(draft_states[each].probe_due for each in chances):
            hopes = {each: BEST_CHANCES[: len(chances[each])] for each in chances}
            if self._allot(hopes, streams, room, True)[0] > MIN_GAIN:
                return list(chances), True
        return [], False

    def _allot(
        self, chances: Chances, streams: int, room: int, proposing: bool
    ) -> tuple[float, dict[Sequence, int]]:
        """The best speed, relative to plain decoding, and each sequence's drafts for it."""
        likeliest = [
            (chance, each) for each in chances for chance in chances[each][: each.max_drafts]
        ]
        likeliest.sort(key=lambda pair: -pair[0])
        best, taken, tokens = 1 / self._costs.relative(streams, 0, proposing), 0, 1.0
        for drafts, (chance, _) in enumerate(likeliest[:room], start=1):
            tokens += chance / streams
            speed = tokens / self._costs.relative(streams, drafts, proposing)
            # Drafts that add hardly a token are not taken on the word of a noisy measurement.
            if tokens > MIN_GAIN and speed > best * (1 if taken else MIN_GAIN):
                best, taken = speed, drafts
        counts: dict[Sequence, int] = {}
        for _, each in likeliest[:taken]:
            counts[each] = counts.get(each, 0) + 1
        return best, counts


def _foresee(sequence: Sequence, draft_state: DraftState) -> list[float]:
    """The chances of the drafts that it will probably have once it has been read."""
    if not sequence.unread:
        return draft_state.offer()[1]
    proposed = draft_state.proposal_chances() if sequence.proposing else []
    return max(draft_state.guess_chances(), proposed, key=sum)


def _forced(draft_states: Mapping[Sequence, DraftState], room: int) -> Drafting:
    drafts = {}
    for each, draft_state in draft_states.items():
        count = min(
            draft_state.settings.forced or 0, each.max_drafts, -(-room // len(draft_states))
        )
        drafts[each] = list(draft_state.offer()[0][:count])
        room -= len(drafts[each])
    proposing = [
        each for each, draft_state in draft_states.items() if draft_state.settings.proposed
    ]
    return Drafting(drafts, frozenset(proposing[:MAX_PROPOSING]))
