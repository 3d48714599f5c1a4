"""The indexer, in three kernels: rounding a token's queries, scoring its keys, and top-k.

A token that sees no more than `index_top_k` keys skips the first two. In V4.1 a fourth kernel picks
candidate blocks from the same scores, and the later indexers score only those.
"""

import math
from collections.abc import Callable

from finback.core.config import V4, Config, Sharing
from finback.ops.cpu.arguments import Count, FloatRows, Floats, Integers, Paged, Places
from finback.ops.cpu.attention import dot_keys, head_block
from finback.ops.cpu.rounding import read_key, write_key
from finback.ops.cpu.target import Target
from finback.ops.cpu.values import Pointer, Value, concatenate, f32, i32, u8, u32
from finback.ops.cpu.vectors import hadamard, highest_ordinal, ordinal, rope
from finback.ops.cpu.writer import Writer
from finback.ops.kv_format import index_key_bytes

KEY_TILE = 256  # keys in an item of work; a row of scores is a whole number of these
BLOCK = Sharing.block_entries


class _Eligible:
    """The keys that a token chooses among, numbered from 0 in the order of their entries.

    They are those that it sees of its `listed` candidate blocks, or with none listed, all.
    """

    def __init__(self, k: Writer, visible: Value, candidates: Pointer, listed: Value) -> None:
        self._k, self._visible, self._candidates = k, visible, candidates
        self._confined = (listed > 0) & (visible > listed * BLOCK)
        count = k.variable(visible)
        with k.when(self._confined):  # Blocks ascend, so only the last can be partly visible.
            in_last = visible - k.index(candidates[listed - 1]) * BLOCK
            count.value = (listed - 1) * BLOCK + in_last.at_least(1).at_most(BLOCK)
        self.count = count.value

    def entry(self, number: Value) -> Value:
        """The entry of an eligible key. It is a visible one, whatever the list holds."""
        k, found = self._k, self._k.variable(number)
        with k.when(self._confined):
            first = k.index(self._candidates[number // BLOCK]) * BLOCK
            found.value = (first + number % BLOCK).at_most(self._visible - 1)
        return found.value


def prepared_values(config: Config, target: Target) -> int:
    """How many f32 a token's prepared queries take.

    They are blocks of [index_dim + 1, heads], whose last row holds the heads' weights.
    """
    heads = head_block(config.index_heads, target)
    return math.ceil(config.index_heads / heads) * heads * (config.index_dim + 1)


def prepare_queries(
    k: Writer,
    index: Value,
    first_token: Count,
    queries: FloatRows,
    weights: FloatRows,
    cos_sin: Floats,
    keys: Paged,
    step: Places,
    prepared: FloatRows,
    *,
    config: Config,
) -> None:
    """Applies RoPE, V4's Hadamard transform and FP4 rounding to one token's indexer queries."""
    token, dim, heads = (
        first_token + index,
        config.index_dim,
        head_block(config.index_heads, k.target),
    )
    with k.when(keys.visible(step.place(token)) > config.index_top_k):
        for at in k.range(0, prepared_values(config, k.target), heads):
            prepared[index][at] = k.zeros(heads)
        query = k.scratch(f32, dim + 1)
        values, exponents = (k.scratch(u8, size) for size in index_key_bytes(config, True))
        for head in k.range(0, config.index_heads):
            query[0] = queries[token][head * dim, dim]
            rope(
                k,
                query + (dim - config.rope_dim),
                cos_sin + token * config.rope_dim,
                config.rope_dim,
            )
            if config.architecture == V4:
                query[0] = hadamard(query[0, dim])
            write_key(k, config, query, values, exponents)
            read_key(k, config, values, exponents, query)
            query[dim] = weights[token][head] / math.sqrt(dim * config.index_heads)
            column = prepared[index] + (head // heads * ((dim + 1) * heads) + head % heads)
            for at in k.range(0, dim + 1):
                column[at * heads] = query[at]


def score_keys(
    k: Writer,
    item: Value,
    first_token: Count,
    prepared: FloatRows,
    keys: Paged,
    step: Places,
    ordinals: Integers,
    key_tiles: Count,
    candidates: Integers,
    listed: Count,
    *,
    config: Config,
) -> None:
    """Scores one tile of a token's eligible keys, and writes the `ordinal` of each score."""
    index, start = item // key_tiles, item % key_tiles * KEY_TILE
    place, unroll = step.place(first_token + index), k.target.registers // 4
    dim, heads = config.index_dim, head_block(config.index_heads, k.target)
    visible, decoded = keys.visible(place), k.scratch(f32, unroll * dim)
    eligible = _Eligible(k, visible, candidates + place.token * listed, listed)
    with k.when(visible > config.index_top_k):
        for first in k.range(start, (start + KEY_TILE).at_most(eligible.count), unroll):
            for offset in k.range(0, unroll):
                number = eligible.entry((first + offset).at_most(eligible.count - 1))
                stored = keys.locate(place, number, index_key_bytes(config, True))
                read_key(k, config, *stored, decoded + offset * dim)
            some = [decoded + offset * dim for offset in range(unroll)]
            sums = [k.variable(k.zeros(heads)) for _ in some]
            for at in k.range(0, prepared_values(config, k.target), (dim + 1) * heads):
                block = prepared[index] + at
                for total, dots in zip(sums, dot_keys(k, block, heads, some, dim), strict=True):
                    total.value = k.fma(dots.at_least(0), block[dim * heads, heads], total.value)
            scores = concatenate([total.value.sum() for total in sums])
            ordinals.view(u32)[index * key_tiles * KEY_TILE + first] = ordinal(scores)


def select_topk(
    k: Writer,
    index: Value,
    first_token: Count,
    keys: Paged,
    step: Places,
    ordinals: Integers,
    key_tiles: Count,
    candidates: Integers,
    listed: Count,
    chosen: Integers,
    *,
    top_k: int,
) -> None:
    """Lists a token's `top_k` best keys in ascending order. Ties go to the earlier key."""
    token = first_token + index
    visible, out = keys.visible(step.place(token)), chosen + token * top_k
    own = ordinals.view(u32) + index * key_tiles * KEY_TILE
    eligible = _Eligible(k, visible, candidates + token * listed, listed)
    for at in k.range(0, top_k):
        out[at] = at.to(i32)
    with k.when(visible > top_k):
        _list_best(k, own, eligible.count, top_k, out, eligible.entry)


def select_candidates(
    k: Writer,
    index: Value,
    first_token: Count,
    keys: Paged,
    step: Places,
    ordinals: Integers,
    key_tiles: Count,
    candidates: Integers,
    *,
    count: int,
) -> None:
    """Lists the `count` blocks with a token's best keys, its newest too. Spoils `ordinals`."""
    token = first_token + index
    blocks = (keys.visible(step.place(token)) + (BLOCK - 1)) // BLOCK
    own, out = ordinals.view(u32) + index * key_tiles * KEY_TILE, candidates + token * count
    for at in k.range(0, count):
        out[at] = at.to(i32)
    with k.when(blocks > count):  # They hold more than a top k, so the token has scores.
        for block in k.range(0, blocks - 1):
            own[block] = own[block * BLOCK, BLOCK].max()
        _list_best(k, own, blocks - 1, count - 1, out, lambda block: block)
        out[count - 1] = (blocks - 1).to(i32)


def _list_best(
    k: Writer,
    ordinals: Pointer,
    size: Value,
    top: int,
    out: Pointer,
    name: Callable[[Value], Value],
) -> None:
    """Lists by `name` the `top` highest of `size` ordinals, in order. Ties go to the first."""

    def count_from(least: Value) -> Value:
        counts = {
            simd_width: k.variable(k.zeros(simd_width, i32)) for simd_width in (k.simd_width, 1)
        }
        for at, simd_width in k.sweep(0, size):
            counts[simd_width].value += (ordinals[at, simd_width] >= least).to(i32)
        return counts[k.simd_width].value.sum() + counts[1].value[0]

    least = highest_ordinal(k, lambda trial: count_from(trial) >= top)
    above = least.equals(2**32 - 1).where(0, count_from(least + 1))
    ties, kept = k.variable(top - above), k.variable(k.index(0))
    for at in k.range(0, size):
        takes_tie = ordinals[at].equals(least) & (ties.value > 0)
        with k.when((ordinals[at] > least) | takes_tie):
            out[kept.value] = name(at).to(i32)
            kept.value += 1
            ties.value -= takes_tie.to(i32)
