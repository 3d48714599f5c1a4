"""Which of a prompt's tokens can skip V4.1's decoder, with no change to any result.

All that the decoder keeps of old tokens is compressed KV that follows from its input. Only its
windows need it to run, and each layer's reaches back one window further. So its state at a position
is exact once it has run on the `lead` tokens before. That state is *wanted* at the prompt's end,
and wherever the prefix cache takes a snapshot.

The spans are cut alike in every placement, since a step's size chooses its kernels and so the bits.
"""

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
        start = sequence.progress.prefilled
        wanted = self._next_wanted(sequence, start)
        skippable = wanted - self._lead - start
        if skippable >= count:
            return count, True
        # With expert offload every step fetches the encoder's experts again, so a prompt that one
        # step holds is left whole. Nor does a few tokens' skip repay a step.
        if len(sequence.tokens) - sequence.progress.resumed <= sequence.chunk:
            return count, False
        worthwhile = self._lead // 2
        if skippable >= worthwhile:
            return skippable, True
        while wanted < start + count:
            following = self._next_wanted(sequence, wanted)
            if following - self._lead - wanted >= worthwhile:
                return wanted - start, False
            wanted = following
        return count, False

    def _next_wanted(self, sequence: Sequence, position: int) -> int:
        end, cache_handle = len(sequence.tokens), sequence.cache_handle
        return min(self._cache.next_snapshot(cache_handle, position), end) if cache_handle else end
