"""Launch settings for the GEMV and GEMM kernels, from a matrix's shape and format alone.

The shipped numbers were measured on an H200, and `finback tune` tries the alternatives on others.
SPLIT_K sets the order of summation, so for batch invariance it must be the same in all steps of up
to `BATCH_INVARIANT_TOKENS` tokens, and it is never tuned. No other setting changes a result.
"""

import math
from collections.abc import Sequence

from triton import cdiv, next_power_of_2

from finback.core.batch import BATCH_INVARIANT_TOKENS
from finback.ops.operands import Matrix
from finback.ops.triton import gemv
from finback.ops.triton.launcher import Launcher, Target
from finback.ops.triton.tiles import TILE_COLUMNS, TILE_ROWS, codec
from finback.ops.triton.tunables import Settings, table

GEMV_JOBS: int = gemv.GEMV_JOBS.value
TYPICAL_EXPERTS = 6  # that a token is routed to
REGISTERS = 128  # that a thread may use
WAVE_WARPS = 2048  # that the GPU holds at once, at that many registers a thread
MAX_SPLITS = 8
FEW_BANDS = 16  # so few, as the router has, leave the GPU idle and get twice the splits
QUEUE_WORDS = 2176  # u32 words of packed weights that a warp of the GEMV holds in registers
MAX_DEPTH = 4  # tiles in that queue
MAX_UNROLL = 8  # tiles of weights in one iteration of the K loop
MAX_PORTABLE_UNROLL = 2  # since unpacking without PTX is slow to compile
MAX_SPLIT_K_UNROLL = 4  # off Hopper, since on a B200 each product takes its own tensor memory
MAX_THREE_BUFFER_WORDS = 1088  # a warp's tiles must be no larger to leave room for a third one

GEMV_ALTERNATIVES = table(("DEPTH", "UNROLL", "registers"), (1, 2, 64), (2, 4, 128), (4, 8, 255))
SPLIT_K_ALTERNATIVES = table(
    ("num_warps", "DEPTH", "UNROLL", "registers"), (4, 2, 4, 255), (8, 1, 2, 128), (8, 2, 8, 255)
)
GEMM_ALTERNATIVES = table(
    ("block", "num_warps", "num_stages"),
    (64, 4, 2),
    (64, 8, 1),
    (64, 8, 3),
    (128, 8, 1),
    (128, 8, 2),
    (128, 8, 3),
)
MMAS_ALTERNATIVES = table(("mmas_agree",), (True,))


def describe(matrices: Sequence[Matrix]) -> str:
    """Names the formats and the shape of matrices, for a tunable's name."""
    _, outputs, inputs = matrices[0].shape
    return f"{'+'.join(matrix.format.name for matrix in matrices)} {outputs}x{inputs}"


def dense_block_size(launch: Launcher, matrices: Sequence[Matrix], tokens: int) -> int:
    """Returns the tokens in a block of a dense product. Blocks of 8 go to `gemv_kernel`."""
    if tokens > BATCH_INVARIANT_TOKENS:
        return 64
    size: int = max(next_power_of_2(tokens), GEMV_JOBS)
    # If all of a GEMV's blocks run at once, it saves the launch that adds up the splits.
    bands = _bands(matrices)
    small = size // GEMV_JOBS * bands * _max_splits(launch.target, matrices) <= WAVE_WARPS
    if small or size == GEMV_JOBS or launch.target.amd:  # no MMA rounds as a plain sum does
        return GEMV_JOBS
    # `tune` compares bits only for the formats of its model, so the setting holds only for those.
    name = f"dense blocks of {size} in {'+'.join(matrix.format.name for matrix in matrices)}"
    agree = launch.target.mmas_agree or launch.tunables(name, MMAS_ALTERNATIVES)
    return size if agree else GEMV_JOBS


def gemv_settings(launch: Launcher, matrices: Sequence[Matrix], *, routed: bool) -> dict[str, int]:
    """Returns the launch options of `gemv_kernel` for one matrix, or for a gate and up pair."""
    splits = _splits(launch.target, matrices, _bands(matrices, routed=routed))
    tuned = launch.tunables(f"gemv {describe(matrices)} in {splits} splits", GEMV_ALTERNATIVES)
    return {
        "num_warps": splits,
        **_loop_settings(launch.target, matrices, splits, QUEUE_WORDS, MAX_UNROLL, tuned),
        **launch.registers(tuned.get("registers", REGISTERS)),
    }


def gemv_amd_settings(
    target: Target, matrices: Sequence[Matrix], *, routed: bool
) -> dict[str, int]:
    """Returns the launch options of `gemv_amd_kernel`. A warp of CDNA's 64 takes two splits."""
    splits = _splits(target, matrices, _bands(matrices, routed=routed))
    return {
        "num_warps": splits if target.rdna else cdiv(splits, 2),
        "num_stages": 1,
        "SPLIT_K": splits,
    }


def gemm_splits(target: Target, matrices: Sequence[Matrix], size: int, tokens: int) -> int:
    """Returns the splits of K between the programs of a dense GEMM in blocks of `size` tokens."""
    return _splits(target, matrices, _bands(matrices) * cdiv(next_power_of_2(tokens), size))


def split_k_settings(
    launch: Launcher, matrices: Sequence[Matrix], size: int, tokens: int
) -> dict[str, int]:
    """Returns the launch options of `split_k_kernel` for blocks of `size` tokens."""
    splits = gemm_splits(launch.target, matrices, size, tokens)
    # Two matrices' accumulators, or their unquantised tiles, need more registers.
    roomy = size * len(matrices) > 64 or _tile_words(matrices) > QUEUE_WORDS // 2
    queue_words = QUEUE_WORDS // (2 if size <= 32 else 4)
    products = MAX_UNROLL if launch.target.hopper_tiles else MAX_SPLIT_K_UNROLL
    name = f"split-K {describe(matrices)} in {splits} splits, for {size} tokens"
    tuned = launch.tunables(name, SPLIT_K_ALTERNATIVES)
    return {
        "num_warps": tuned.get("num_warps", 8),
        **_loop_settings(launch.target, matrices, splits, queue_words, products, tuned),
        **launch.registers(tuned.get("registers", 255 if roomy else REGISTERS)),
    }


def tuned_gemm(launch: Launcher, matrices: Sequence[Matrix], jobs: str) -> Settings:
    """Returns the tuned settings of the `gemm_kernel` launches that share their blocks of jobs."""
    return launch.tunables(f"gemm {describe(matrices)}, for {jobs}", GEMM_ALTERNATIVES)


def gemm_settings(target: Target, matrices: Sequence[Matrix], tuned: Settings) -> dict[str, int]:
    """Returns the launch options of `gemm_kernel` for one matrix, or for a gate and up pair."""
    if tuned:
        return {"num_warps": tuned["num_warps"], "num_stages": tuned["num_stages"]}
    if not target.hopper_tiles:
        return {"num_warps": 4, "num_stages": 1}
    buffers = 3 if _tile_words(matrices) <= MAX_THREE_BUFFER_WORDS else 2
    return {"num_warps": 8, "num_stages": buffers}


def gemm_amd_settings(
    target: Target, matrices: Sequence[Matrix], tuned: Settings, splits: int
) -> dict[str, int]:
    """Returns the launch options of `gemm_amd_kernel`."""
    parts = 4 if target.rdna else 1
    return {**gemm_settings(target, matrices, tuned), "SPLIT_K": splits, "PARTS": parts}


def _bands(matrices: Sequence[Matrix], *, routed: bool = False) -> int:
    """Returns the bands that one token is multiplied by."""
    members, outputs, _ = matrices[0].shape
    return math.ceil(outputs / TILE_ROWS) * (TYPICAL_EXPERTS if routed else members)


def _splits(target: Target, matrices: Sequence[Matrix], bands: int) -> int:
    """Returns the splits of K with which so many bands fill one wave of the GPU."""
    k_tiles = matrices[0].shape[2] // TILE_COLUMNS
    return _power_of_two_dividing(k_tiles, min(WAVE_WARPS // bands, _max_splits(target, matrices)))


def _max_splits(target: Target, matrices: Sequence[Matrix]) -> int:
    # On AMD, the operands of 16 warps would take all of the shared memory.
    return 2 * MAX_SPLITS if target.ptx and _bands(matrices) <= FEW_BANDS else MAX_SPLITS


def _loop_settings(
    target: Target,
    matrices: Sequence[Matrix],
    splits: int,
    queue_words: int,
    products: int,
    tuned: Settings,
) -> dict[str, int]:
    """Returns the options of the K loop, in which a warp holds up to `queue_words` of weights.

    Unless it is `tuned`, an iteration has at most so many `products`, of all matrices together.
    """
    split_tiles = matrices[0].shape[2] // TILE_COLUMNS // splits
    most = products // len(matrices) if target.ptx else MAX_PORTABLE_UNROLL
    # A quarter more is allowed, or V4.1's splits of 5, 9 and 10 tiles could not be unrolled.
    limit = tuned.get("UNROLL", most) * 5 // 4
    unroll = max(count for count in range(1, limit + 1) if split_tiles % count == 0)
    depth = tuned.get("DEPTH", queue_words // _tile_words(matrices))
    depth = max(min(depth, unroll, MAX_DEPTH), 1)
    return {"num_stages": 1, "SPLIT_K": splits, "DEPTH": depth, "UNROLL": unroll}


def _tile_words(matrices: Sequence[Matrix]) -> int:
    """Returns the u32 words in one tile of each matrix together."""
    return sum(codec(matrix.format).words for matrix in matrices)


def _power_of_two_dividing(count: int, limit: int) -> int:
    """Returns the largest power of two that divides `count` and is at most `limit`, or else 1."""
    return math.gcd(count, 1 << max(limit.bit_length() - 1, 0))
