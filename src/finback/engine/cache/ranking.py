"""The order in which a full tier of the prefix cache evicts.

A request stamps every segment that it passes through. So the segments that share a stamp are those
that only this request's return would need: a whole conversation, but of a side request only what
follows the system prompt. Their worth is the tokens that it would take to compute them again,
divided by the stamp's age.
"""

from collections import Counter
from collections.abc import Collection, Mapping

from finback.engine.cache.tree import Segment

INTERVAL = 2048
"""A snapshot is saved at every multiple, so an edit costs fewer tokens than this before it."""

SLACK = 64  # a full tier frees 1/SLACK more, so that it need not rank for each newcomer
THINNING = 16  # the least useful snapshot is worth this much less than its conversation


class Ranking:
    """The eviction policy of every tier. Its clock ticks as each request starts and ends."""

    def __init__(self) -> None:
        self._clock = 0
        # Each running request's length at admission, by its stamp. Its segments are ranked as if it
        # had already saved that much.
        self.promised: dict[int, int] = {}

    def stamp(self, tip: Segment) -> int:
        """Advance the clock, and mark `tip` and its ancestors as used now. Returns the stamp."""
        self._clock += 1
        for segment in tip.path():
            segment.used = self._clock
        return self._clock

    def order(self, segments: Collection[Segment]) -> list[Segment]:
        """Sort `segments` for eviction: the least worth first, and each before its parent."""
        worth = self._worth(segments)
        return sorted(segments, key=lambda segment: (worth[segment], -segment.end))

    def order_with_thinning(self, segments: Collection[Segment]) -> list[tuple[Segment, bool]]:
        """Sort evictions as `order` does, with earlier ones that take only a segment's snapshot.

        Each item is a segment, and whether only its snapshot goes.
        """
        worth = self._worth(segments)
        moves = [(worth[segment], -segment.end, segment, False) for segment in segments]
        moves += [
            (worth[segment] * _snapshot_worth(segment), segment.end, segment, True)
            for segment in segments
            if len(segment.children) == 1 and segment.wanted != segment.used
        ]
        moves.sort(key=lambda move: move[:2])
        return [move[2:] for move in moves]

    def _worth(self, segments: Collection[Segment]) -> Mapping[Segment, float]:
        tokens: Counter[int] = Counter()
        for segment in segments:
            tokens[segment.used] += segment.end - segment.start
        by_stamp = {
            stamp: max(count, self.promised.get(stamp, 0)) / (1 + self._clock - stamp)
            for stamp, count in tokens.items()
        }
        worth = {segment: by_stamp[segment.used] for segment in segments}
        for segment in sorted(segments, key=lambda segment: -segment.end):
            if segment.parent in worth:  # it is needed for as long as any child is
                worth[segment.parent] = max(worth[segment.parent], worth[segment])
        return worth


def _snapshot_worth(segment: Segment) -> float:
    """The fraction of its segment's worth that a snapshot in the middle of a conversation has.

    Every second snapshot goes first, then every second of the rest, so that gaps widen evenly.
    """
    intervals, between = divmod(segment.end, INTERVAL)
    spacing = 1 if between else intervals & -intervals  # the largest power of two that divides it
    return spacing / (spacing + THINNING)
