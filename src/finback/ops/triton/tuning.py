"""Launch settings for the product kernels, from a matrix's shape and format alone.

The numbers were measured on an H200. The warps set the order of summation, so their number must be
the same for all steps of up to `BATCH_INVARIANT_TOKENS` rows.
"""

import math
from collections.abc import Sequence

from triton import cdiv

from finback.core.batch import BATCH_INVARIANT_TOKENS
from finback.ops.operands import Matrix
from finback.ops.triton.launcher import Launcher, Target
from finback.ops.triton.tiles import TILE_COLUMNS, TILE_ROWS, codec
from finback.weights.formats import IQ2_XXS, Q2_K

TYPICAL_EXPERTS = 6  # of a token
REGISTERS = 128  # of a thread
WAVE_WARPS = 2048  # that the GPU holds at once, with that many
ROUTED_WARPS = 3072
SMALL_TURN_WORDS = 704  # of the tiles that a warp loads at once
LARGE_TURN_WORDS = 2176
FEW_TURNS = 4
PIPELINED_WORDS = 1088  # the most words of tiles a warp that leave room for a third stage
MIN_PROGRAMS = 256


def few_rows(
    launch: Launcher, pair: Sequence[Matrix], tokens: int, *, routed: bool, aside: bool
) -> dict[str, int]:
    """As many warps as make one wave, or half as many where other work shares the GPU.

    That is so in a larger step, and for a product that runs `aside`, beside another branch.
    """
    (members, outputs, inputs), words = pair[0].shape, _words(pair)
    shared = aside or tokens > BATCH_INVARIANT_TOKENS
    programs = cdiv(outputs, TILE_ROWS) * (TYPICAL_EXPERTS if routed else members)
    most = min((ROUTED_WARPS if routed else WAVE_WARPS) // programs, 8) // (1 + shared)
    warps = _power_of_two_dividing(inputs // TILE_COLUMNS, most)
    tiles = inputs // TILE_COLUMNS // warps  # of each warp
    # A warp of few turns gains most by starting early, and one of many by taking more at once.
    depth = 2 if warps == 8 and words <= SMALL_TURN_WORDS else 1
    ahead = not routed and tiles <= FEW_TURNS * depth
    if not ahead:
        depth = min((SMALL_TURN_WORDS if routed else LARGE_TURN_WORDS) // words, 4)
    registers = _routed_registers(pair, tokens) if routed else REGISTERS
    turn = {"DEPTH": _power_of_two_dividing(tiles, depth), "AHEAD": ahead}
    return {"num_warps": warps, "num_stages": 1, **turn, **launch.registers(registers)}


def many_rows(target: Target, pair: Sequence[Matrix], *, split: bool) -> dict[str, int]:
    """With `split`, the jobs are too few to fill the GPU unless programs share out the inputs."""
    stages = 1 if not target.roomy else 3 if _words(pair) <= PIPELINED_WORDS else 2
    if not split:
        return {"num_warps": 8 if target.roomy else 4, "num_stages": stages, "SPLITS": 1}
    (members, outputs, inputs), warps, splits = pair[0].shape, 4, 1
    programs = members * cdiv(outputs, warps * TILE_ROWS)
    while splits * programs < MIN_PROGRAMS and inputs // TILE_COLUMNS % (4 * splits) == 0:
        splits *= 2
    return {"num_warps": warps, "num_stages": stages, "SPLITS": splits}


def _routed_registers(pair: Sequence[Matrix], tokens: int) -> int:
    """The 2-bit formats get by with fewer, and are quicker with more programs at once."""
    formats = [matrix.format for matrix in pair]
    if formats == [Q2_K]:
        return 80
    return 96 if formats == [IQ2_XXS, IQ2_XXS] and tokens > 1 else REGISTERS


def _words(pair: Sequence[Matrix]) -> int:
    return sum(codec(matrix.format).words for matrix in pair)


def _power_of_two_dividing(count: int, most: int) -> int:
    """The largest that is no more than `most`, or 1."""
    return math.gcd(count, 1 << max(most.bit_length() - 1, 0))
