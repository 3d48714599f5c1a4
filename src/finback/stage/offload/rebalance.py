"""Keeps the most used experts anchored, for layers whose experts RAM does not hold in full.

No miss evicts an anchored expert, since it has no copy in RAM. So between two steps, kernels
swap a few anchored experts that have cooled for others. The host waits for none of it.
"""

import itertools
from collections.abc import Sequence

from finback.ops.triton.host_slots import plan_swaps
from finback.stage.offload.layer import CachedExperts, fetches_all

PERIOD_STEPS = 4  # from one layer's turn to the next's
MAX_SWAPS = 16  # in a turn; each waits for a read from the disk


class Rebalancer:
    """Gives the layers that have anchored experts their turns at swapping them."""

    def __init__(self, layers: Sequence[CachedExperts]) -> None:
        self._layers = layers
        self._turns = itertools.cycle(layers)
        self._steps = 0
        self._cooled = layers[0].residency.moves.new_zeros(1 + 2 * MAX_SWAPS)
        self._swap(layers[0])  # which compiles its kernels

    def before_step(self, num_tokens: int) -> None:
        """Queue the swaps that are due. No other step may be under way.

        A large step reads every expert that RAM lacks anyway, so there all layers have a turn.
        """
        self._steps += 1
        if fetches_all(num_tokens):
            for cached in self._layers:
                self._swap(cached)
        elif self._steps % PERIOD_STEPS == 0:
            self._swap(next(self._turns))

    def _swap(self, cached: CachedExperts) -> None:
        """Queue a layer's swaps. The rising experts go first, to free their host slots."""
        source, residency = cached.source, cached.residency
        assert source.file is not None
        most = min(MAX_SWAPS, source.file.most)
        plan_swaps(cached.launch, residency, self._cooled, most)
        for moves in (residency.moves, self._cooled):
            source.fetch_between_steps(
                cached.launch, residency, cached.in_slots, moves, range(most)
            )
