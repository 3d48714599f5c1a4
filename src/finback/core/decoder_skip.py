"""Which of a prompt's tokens can skip V4.1's decoder, with no change to any result.

All that the decoder keeps of old tokens is compressed KV that follows from its input. Only its
windows need it to run, and each layer's reaches back one window further. So its state at a position
is exact once it has run on the `lead` tokens before. That state is *wanted* at the prompt's end,
and wherever the prefix cache takes a snapshot.

The spans are cut alike in every placement, since a step's size chooses its kernels and so the bits.
"""

from collections.abc import Callable


def shape_span(
    lead: int, start: int, count: int, next_wanted: Callable[[int], int], *, fits_a_step: bool
) -> tuple[int, bool]:
    """Return how many of its `count` tokens from `start` a prompt runs, and whether they may skip.

    `next_wanted` gives the first position after another at which the state is wanted.
    """
    wanted = next_wanted(start)
    skippable = wanted - lead - start
    if skippable >= count:
        return count, True
    # With expert offload every step fetches the encoder's experts again, so a prompt that one
    # step holds is left whole. Nor does a few tokens' skip repay a step.
    if fits_a_step:
        return count, False
    worthwhile = lead // 2
    if skippable >= worthwhile:
        return skippable, True
    while wanted < start + count:
        following = next_wanted(wanted)
        if following - lead - wanted >= worthwhile:
            return wanted - start, False
        wanted = following
    return count, False
