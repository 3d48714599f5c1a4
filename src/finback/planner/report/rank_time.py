"""What a tensor split changes in a stage's time: less to read and multiply, and the exchanges."""

import math
from functools import cache

from finback.planner.report import calibration

EXCHANGES_A_LAYER = 2  # after attention, and after the experts


@cache
def busiest_share(used: int, ranks: int) -> float:
    """The mean fraction of a token's experts on the rank that has most, for which the others wait.

    Each expert is taken to be on any rank with the same chance.
    """

    def ways(experts: int, holders: int, most: int) -> int:
        if not holders:
            return int(experts == 0)
        counts = range(min(experts, most) + 1)
        return sum(math.comb(experts, n) * ways(experts - n, holders - 1, most) for n in counts)

    every: int = ranks**used
    return sum(1 - ways(used, ranks, most) / every for most in range(used)) / used


def exchange_seconds(ranks: int, tokens: float, hidden_size: int, bus: float) -> float:
    """The time of one layer's exchanges, on a `bus` of so many bytes a second."""
    sent = 2 * (ranks - 1) / ranks * 4 * tokens * hidden_size
    moving = sent / (calibration.EXCHANGE_REACHED * bus) if tokens > 1 else 0
    return EXCHANGES_A_LAYER * (calibration.EXCHANGE_SECONDS[ranks] + moving)
