"""The order in which a full tier of the prefix cache evicts.

A request stamps every entry that it passes through. So the entries that share a stamp are those
that only this request's return would need: a whole conversation, but of a side request only what
follows the system prompt. Their worth is the tokens that it would take to compute them again,
divided by the stamp's age.
"""

from collections import Counter
from collections.abc import Collection, Mapping

from finback.engine.cache.tree import Entry

INTERVAL = 2048
"""A snapshot is saved at every multiple, so an edit costs fewer tokens than this before it."""

SLACK = 64  # a full tier frees 1/SLACK more, so that it need not rank for each newcomer
THINNING = 16  # the least useful snapshot is worth this much less than its conversation


class Ranking:
    """The eviction policy of every tier. Its clock ticks as each request starts and ends."""

    def __init__(self) -> None:
        self._clock = 0
        # Each running request's length at admission, by its stamp. Its entries are ranked as if it
        # had already saved that much.
        self.promised: dict[int, int] = {}

    def stamp(self, tip: Entry) -> int:
        """Advance the clock, and mark `tip` and its ancestors as used now. Returns the stamp."""
        self._clock += 1
        for entry in tip.path():
            entry.used = self._clock
        return self._clock

    def order(self, entries: Collection[Entry]) -> list[Entry]:
        """Sort `entries` for eviction: the least worth first, and each before its parent."""
        worth = self._worth(entries)
        return sorted(entries, key=lambda entry: (worth[entry], -entry.end))

    def order_with_thinning(self, entries: Collection[Entry]) -> list[tuple[Entry, bool]]:
        """Sort evictions as `order` does, with earlier ones that take only an entry's snapshot.

        Each item is an entry, and whether only its snapshot goes.
        """
        worth = self._worth(entries)
        moves = [(worth[entry], -entry.end, entry, False) for entry in entries]
        moves += [
            (worth[entry] * _snapshot_worth(entry), entry.end, entry, True)
            for entry in entries
            if len(entry.children) == 1 and entry.wanted != entry.used
        ]
        moves.sort(key=lambda move: move[:2])
        return [move[2:] for move in moves]

    def _worth(self, entries: Collection[Entry]) -> Mapping[Entry, float]:
        tokens: Counter[int] = Counter()
        for entry in entries:
            tokens[entry.used] += entry.end - entry.start
        by_stamp = {
            stamp: max(count, self.promised.get(stamp, 0)) / (1 + self._clock - stamp)
            for stamp, count in tokens.items()
        }
        worth = {entry: by_stamp[entry.used] for entry in entries}
        for entry in sorted(entries, key=lambda entry: -entry.end):
            if entry.parent in worth:  # it is needed for as long as any child is
                worth[entry.parent] = max(worth[entry.parent], worth[entry])
        return worth


def _snapshot_worth(entry: Entry) -> float:
    """The fraction of its entry's worth that a snapshot in the middle of a conversation has.

    Every second snapshot goes first, then every second of the rest, so that gaps widen evenly.
    """
    intervals, between = divmod(entry.end, INTERVAL)
    spacing = 1 if between else intervals & -intervals  # the largest power of two that divides it
    return spacing / (spacing + THINNING)
