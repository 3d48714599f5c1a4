"""Applies the rule of `core/decoder_skip.py` to the engine's prompts and their snapshots."""

from functools import partial

from finback.core.decoder_skip import shape_span
from finback.engine.cache.prefix import PrefixCache
from finback.engine.sequence import Sequence


class DecoderSkip:
    """Shapes the spans of prompts. With a `lead` of 0, as in V4, it changes nothing."""

    def __init__(self, lead: int, cache: PrefixCache) -> None:
        self._lead = lead
        self._cache = cache

    def shape(self, sequence: Sequence, count: int) -> tuple[int, bool]:
        """Return how many of its next `count` tokens a prompt runs, and whether they may skip."""
        if not self._lead or sequence.sampling is None or sequence.scoring is not None:
            return count, False
        progress, next_wanted = sequence.progress, partial(self._next_wanted, sequence)
        fits = len(sequence.tokens) - progress.resumed <= sequence.chunk
        return shape_span(self._lead, progress.prefilled, count, next_wanted, fits_a_step=fits)

    def _next_wanted(self, sequence: Sequence, position: int) -> int:
        end, cache_handle = len(sequence.tokens), sequence.cache_handle
        return min(self._cache.next_snapshot(cache_handle, position), end) if cache_handle else end
