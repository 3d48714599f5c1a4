"""One attention sub-layer, in the order of the DeepSeek V4 paper.

Queries are low-rank, as in MLA, and one KV entry is both key and value for all heads. Every layer
attends to a sliding window of recent tokens. Most also pool each `ratio` tokens into a compressed
KV entry, and attend either to all of those (heavily compressed attention, HCA) or to the top k of
a lightning indexer (compressed sparse attention, CSA). `AttentionSpec` says which.

In shapes, T is the step's tokens, D the hidden size and H the heads. An *input* has the dtype that
the backend multiplies in. N is an RMS norm, and R_p is RoPE at position p.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from finback.model.kv_cache import LayerCache, show_to_snapshots
from finback.model.rope import CosSin
from finback.model.weights import Attention
from finback.ops.interface import Ops
from finback.ops.operands import Recent, Step


def attention(
    ops: Ops, x: Tensor, weights: Attention, cache: LayerCache, cos_sin: CosSin, step: Step
) -> Tensor:
    """Attend, and add the step's tokens to the KV cache: input [T, D] -> f32 [T, D]."""
    schedule = _with_indexer if weights.indexer else _without_indexer
    q, window, pooled, top_k = schedule(ops, x, weights, cache, cos_sin, step)
    o = sparse_attention(ops, q, window, top_k, weights, cache, cos_sin, step)
    del q  # It is a long step's largest tensor.
    output = partial(grouped_output, ops, o, weights)
    if not weights.causal:
        return output()
    return beside_storing(ops, output, [window, *pooled.kv, *pooled.keys], step)


# 1. Low-rank queries


def query_latent(ops: Ops, q_a: Tensor, weights: Attention) -> Tensor:
    """The latent c = N(wq_a x), as input [T, q_rank]."""
    return ops.rms_norm(q_a, weights.q_norm)


def low_rank_queries(ops: Ops, c: Tensor, weights: Attention) -> Tensor:
    """The queries wq_b c, as input [T, H * head_dim]. `Ops.attend` normalises and rotates them."""
    return ops.linear(c, weights.wq_b, as_input=True)


# 2. Shared KV


def shared_kv(
    ops: Ops, kv: Tensor, weights: Attention, cache: LayerCache, cos_sin: CosSin
) -> Recent:
    """The window KV: R_p(N(wkv x)) as [T, head_dim], beside the ring of earlier tokens' entries."""
    return Recent(ops.window_kv(kv, weights.kv_norm, cos_sin.token), cache.window)


# 3. Compressor


class Pooled(NamedTuple):
    """The compressors' projections of x. Values and gates are kept for unfinished groups."""

    kv: Sequence[Recent] = ()  # values and gates, each f32 [T, groups_per_entry * head_dim]
    keys: Sequence[Recent] = ()  # the same for the indexer's keys, with index_dim
    index_weights: Tensor | None = None  # f32 [T, index_heads]: weights_proj x, from the same GEMM


def compressor_inputs(ops: Ops, x: Tensor, weights: Attention, cache: LayerCache) -> Pooled:
    """Project x for the layer's compressor, and for its indexer's if it has one."""
    assert cache.compressed_kv is not None
    values, gates, *for_indexer = weights.compressor_inputs.project(ops, x)
    kv = cache.compressed_kv.recents(values, gates)
    if cache.keys is None:
        return Pooled(kv)
    key_values, key_gates, index_weights = for_indexer
    return Pooled(kv, cache.keys.recents(key_values, key_gates), index_weights)


def compress_kv(
    ops: Ops, pooled: Pooled, weights: Attention, cache: LayerCache, cos_sin: CosSin, step: Step
) -> None:
    """Append a compressed KV entry for each group that the step completes.

    An entry is R(N(sum of softmax(gates + ape) * values)) over its tokens, channel by channel.
    """
    assert weights.compressor is not None
    assert cache.compressed_kv is not None
    values, gates = pooled.kv
    paged = cache.compressed_kv.paged
    ops.compress_kv(values, gates, weights.compressor, cos_sin.group, paged, step)


def compress_keys(
    ops: Ops, pooled: Pooled, weights: Attention, cache: LayerCache, cos_sin: CosSin, step: Step
) -> None:
    """Append an indexer key for each such group, made in the same way."""
    assert weights.indexer is not None
    assert weights.indexer.compressor is not None
    assert cache.keys is not None
    values, gates = pooled.keys
    compressor = weights.indexer.compressor
    ops.compress_keys(values, gates, compressor, cos_sin.group, cache.keys.paged, step)


# 4. Lightning indexer


def index_queries(ops: Ops, c: Tensor, weights: Attention) -> Tensor:
    """The indexer's own queries from the latent c, as input [T, index_heads * index_dim]."""
    assert weights.indexer is not None
    return ops.linear(c, weights.indexer.wq_b, as_input=True)


def lightning_indexer(
    ops: Ops, index_q: Tensor, pooled: Pooled, cache: LayerCache, cos_sin: CosSin, step: Step
) -> Tensor:
    """Each token's best compressed KV entries, as i32 [T, index_top_k].

    An entry's score is the sum over the indexer's heads of weight * ReLU(query . key).
    """
    assert pooled.index_weights is not None
    assert cache.keys is not None
    return ops.indexer_topk(index_q, pooled.index_weights, cos_sin.token, cache.keys.paged, step)


# 5. Sparse attention with sinks


def sparse_attention(
    ops: Ops,
    q: Tensor,
    window: Recent,
    top_k: Tensor | None,
    weights: Attention,
    cache: LayerCache,
    cos_sin: CosSin,
    step: Step,
) -> Tensor:
    """The heads' outputs, rotated back by R_-p, as input [T, H * head_dim].

    One softmax spans the window, the compressed KV (the `top_k` entries, or else all) and the
    head's sink, which is a learned logit without a value.
    """
    compressed_kv = cache.compressed_kv.paged if cache.compressed_kv else None
    return ops.attend(
        q, weights.sinks, cos_sin.token, window, compressed_kv, top_k, step, causal=weights.causal
    )


# 6. Grouped output projection


def grouped_output(ops: Ops, o: Tensor, weights: Attention) -> Tensor:
    """Project each group of heads to out_rank values, and all groups together to f32 [T, D]."""
    z = ops.linear(o, weights.wo_a, as_input=True)  # [T, out_groups * out_rank]
    return ops.linear(z, weights.wo_b)


# What follows is only scheduling: in a CUDA graph, the branches of a `fork_join` run at once.
# The first should be the longer chain, since only its launches overlap earlier ones.


def _without_indexer(
    ops: Ops, x: Tensor, weights: Attention, cache: LayerCache, cos_sin: CosSin, step: Step
) -> tuple[Tensor, Recent, Pooled, Tensor | None]:
    """Steps 1 and 2 beside step 3, if any -> the queries, the window KV, `Pooled` and no top k."""

    def queries_and_window() -> tuple[Tensor, Recent]:
        q_a, kv = weights.wq_a_wkv.project(ops, x)
        q = low_rank_queries(ops, query_latent(ops, q_a, weights), weights)
        return q, shared_kv(ops, kv, weights, cache, cos_sin)

    def compressed() -> Pooled:
        if weights.compressor is None:
            return Pooled()
        pooled = compressor_inputs(ops, x, weights, cache)
        compress_kv(ops, pooled, weights, cache, cos_sin, step)
        return pooled

    q_and_window, pooled = ops.fork_join(queries_and_window, compressed)
    return *q_and_window, pooled, None


def _with_indexer(
    ops: Ops, x: Tensor, weights: Attention, cache: LayerCache, cos_sin: CosSin, step: Step
) -> tuple[Tensor, Recent, Pooled, Tensor | None]:
    """Steps 1 to 4 -> the queries, the window KV, `Pooled` and the top k.

    What the indexer needs comes first. The large wq_b is then read while the indexer runs.
    """

    def latents() -> tuple[Recent, Tensor, Tensor]:
        q_a, kv = weights.wq_a_wkv.project(ops, x)
        window, c = shared_kv(ops, kv, weights, cache, cos_sin), query_latent(ops, q_a, weights)
        return window, c, index_queries(ops, c, weights)

    def keys() -> Pooled:
        pooled = compressor_inputs(ops, x, weights, cache)
        compress_keys(ops, pooled, weights, cache, cos_sin, step)
        return pooled

    from_latents, pooled = ops.fork_join(latents, keys)
    window, c, index_q = from_latents

    def top_entries() -> Tensor:
        top_k = lightning_indexer(ops, index_q, pooled, cache, cos_sin, step)
        compress_kv(ops, pooled, weights, cache, cos_sin, step)
        return top_k

    top_k, q = ops.fork_join(top_entries, partial(low_rank_queries, ops, c, weights))
    return q, window, pooled, top_k


def beside_storing(
    ops: Ops, output: Callable[[], Tensor], recents: Sequence[Recent], step: Step
) -> Tensor:
    """Compute `output` while the step's window KV and compressor inputs go into their rings."""
    show_to_snapshots(recents, step)
    y, _ = ops.fork_join(output, partial(ops.store_window, recents, step))
    return y
