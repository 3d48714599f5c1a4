"""Chunked prefill: how the prompts that have slots divide the tokens of a prompt step.

Prompts are prefilled one after another, which serves each sooner than doing all side by side.
Groups go round-robin, a prompt at a time, and lower priority values go first. Prompts shorter than
the current one may overtake it with half of each step, so it holds up nobody for long.
"""

from collections import Counter
from collections.abc import Hashable

from finback.engine.sequence import Sequence

MAX_OVERRULED = 8
"""After so many steps in which priorities overruled the line's order, one step ignores them."""


class PromptLine:
    """The order in which running sequences are prefilled."""

    def __init__(self, chunk: int) -> None:
        self._chunk = chunk
        self._line: list[Sequence] = []
        self._overruled = 0

    def divide(self, prompts: list[Sequence]) -> dict[Sequence, int]:
        """Return the number of tokens that each of `prompts` gets in the next step, if any."""
        present = set(prompts)
        self._line = [each for each in dict.fromkeys(self._line + prompts) if each in present]
        counts: dict[Sequence, int] = {}
        room = self._chunk
        for sequence, max_tokens in self._claims() if prompts else ():
            if room:
                counts[sequence] = min(max_tokens, room, sequence.backlog, sequence.chunk)
                room -= counts[sequence]
        served = {each.group_key for each, count in counts.items() if count == each.backlog}
        self._line.sort(key=lambda each: each.group_key in served)
        return counts

    def _claims(self) -> list[tuple[Sequence, int]]:
        """Order the prompts for the step's tokens, each with the most that it may take."""
        seen: Counter[Hashable] = Counter()
        place: dict[Sequence, int] = {}  # within its group
        for sequence in self._line:
            place[sequence] = seen[sequence.group_key]
            seen[sequence.group_key] += 1
        order = sorted(self._line, key=lambda each: (each.precedence, place[each]))
        if order[0] is self._line[0]:
            self._overruled = 0
        elif self._overruled < MAX_OVERRULED:
            self._overruled += 1
        else:
            self._overruled = 0
            order.sort(key=lambda each: each is not self._line[0])

        first = order[0]
        shorter = [
            each
            for each in order
            if each.tokens_awaited < first.tokens_awaited and each.priority <= first.priority
        ]
        claims: dict[Sequence, int] = {}
        room = self._chunk // 2
        for sequence in sorted(shorter, key=lambda each: (place[each], each.tokens_awaited)):
            if room:
                claims[sequence] = min(sequence.backlog, room)
                room -= claims[sequence]
        return [*claims.items(), *((each, self._chunk) for each in order if each not in claims)]
