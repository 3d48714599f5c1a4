"""Device functions that mix a sub-layer's output into one token's mHC copies.

The Triton and Gluon kernels share them, so that the hidden states get the same bits from both.
`outputs` is (first, second, first_parts, second_parts): the sub-layer's output is the sum of
`first`, [T, first_parts, D] of f32, bf16 or f16, and `second`, f32 [T, second_parts, D] with at
most one part.
"""

import triton
import triton.language as tl


@triton.jit
def weighted_sum(weights, values):
    """Sums the products of two tuples of four, in an order that the compiler cannot change."""
    total = weights[0] * values[0]
    for i in tl.static_range(1, 4):
        total = tl.fma(weights[i], values[i], total)
    return total


@triton.jit
def load_copies(first, mask, HIDDEN_SIZE: tl.constexpr, CACHE: tl.constexpr):
    """Loads the same columns of four rows of HIDDEN_SIZE, as f32."""
    copies = ()
    for copy in tl.static_range(4):
        loaded = tl.load(first + copy * HIDDEN_SIZE, mask, 0.0, cache_modifier=CACHE)
        copies += (loaded.to(tl.float32),)
    return copies


@triton.jit
def load_pre(pre, token):
    """Loads a token's four delayed pre weights."""
    weights = ()
    for copy in tl.static_range(4):
        weights += (tl.load(pre + 4 * token + copy),)
    return weights


@triton.jit
def update_copies(
    hidden, mixing, outputs, token, column, mask, HIDDEN_SIZE: tl.constexpr, MAX_PARTS: tl.constexpr
):
    """Applies post and comb to some columns of `hidden` in place, and returns the four copies.

    With no parts the hidden states stay as they are. That is decided at run time, so that the first
    layer of a stage runs the same code, and gets the same bits, as it would in mid-stage.

    No two warps may hold the same column, since no barrier parts the loads from the stores.
    """
    first, second, first_parts, second_parts = outputs
    # All but `mixing` is read once, and bypasses L1 to leave it to `fn`.
    place = second + token * HIDDEN_SIZE + column
    output = tl.load(place, mask & (second_parts > 0), 0.0, cache_modifier=".cg")
    for part in tl.static_range(MAX_PARTS):
        place = first + (token * first_parts + part) * HIDDEN_SIZE + column
        loaded = tl.load(place, mask & (part < first_parts), 0.0, cache_modifier=".cg")
        output += loaded.to(tl.float32)
    own, changes = hidden + token * 4 * HIDDEN_SIZE + column, first_parts > 0
    old, new = load_copies(own, mask, HIDDEN_SIZE, ".cg"), ()
    for copy in tl.static_range(4):
        post, comb = tl.load(mixing + token * 20 + copy, changes, 0.0), ()
        for source in tl.static_range(4):
            cell = mixing + token * 20 + 4 + 4 * source + copy
            comb += (tl.load(cell, changes, 1.0 if source == copy else 0.0),)
        new += (tl.fma(post, output, weighted_sum(comb, old)),)
    for copy in tl.static_range(4):
        tl.store(own + copy * HIDDEN_SIZE, new[copy], mask & changes)
    return new
