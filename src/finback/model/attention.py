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
    latents, pooled = ops.fork_join(
        partial(project_latents, ops, x, weights),
        partial(compress, ops, x, weights, cache, cos_sin, step),
    )
    q, window, top_k = _overlap(
        ops,
        partial(low_rank_queries, ops, latents, weights),
        partial(shared_kv, ops, latents, weights, cache, cos_sin),
        partial(lightning_indexer, ops, latents, pooled, cache, cos_sin, step),
        has_indexer=weights.indexer is not None,
    )
    o = sparse_attention(ops, q, window, top_k, weights, cache, cos_sin, step)
    del q  # It is a long step's largest tensor.
    output = partial(grouped_output, ops, o, weights)
    if not weights.causal:
        return output()
    return _beside_storing(ops, output, [window, *pooled.recents], step)


# 1. Low-rank queries


class Latents(NamedTuple):
    """The narrow projections of x from which queries and window KV are made."""

    c: Tensor  # input [T, q_rank]: N(wq_a x)
    kv: Tensor  # f32 [T, head_dim]: wkv x
    index_q: Tensor | None  # input [T, index_heads * index_dim]: the indexer's wq_b c


def project_latents(ops: Ops, x: Tensor, weights: Attention) -> Latents:
    """Project x down to the query latent c and the KV, and c up to the indexer's queries."""
    q_a, kv = weights.wq_a_wkv.project(ops, x)
    c = ops.rms_norm(q_a, weights.q_norm)
    index_q = ops.linear(c, weights.indexer.wq_b, as_input=True) if weights.indexer else None
    return Latents(c, kv, index_q)


def low_rank_queries(ops: Ops, latents: Latents, weights: Attention) -> Tensor:
    """The queries wq_b c, as input [T, H * head_dim]. `Ops.attend` normalises and rotates them."""
    return ops.linear(latents.c, weights.wq_b, as_input=True)


# 2. Shared KV


def shared_kv(
    ops: Ops, latents: Latents, weights: Attention, cache: LayerCache, cos_sin: CosSin
) -> Recent:
    """The window KV: R_p(N(wkv x)) as [T, head_dim], beside the ring of earlier tokens' entries."""
    return Recent(ops.window_kv(latents.kv, weights.kv_norm, cos_sin.token), cache.window)


# 3. Compressor


class Pooled(NamedTuple):
    """What later steps need of the compressors' projections."""

    recents: list[Recent]  # each compressor's values and gates, kept for unfinished groups
    index_weights: Tensor | None  # f32 [T, index_heads]: weights_proj x, from the same GEMM


def compress(
    ops: Ops, x: Tensor, weights: Attention, cache: LayerCache, cos_sin: CosSin, step: Step
) -> Pooled:
    """Append a compressed KV entry, and an indexer key, for each group that the step completes.

    An entry is R(N(sum of softmax(gates + ape) * values)) over its tokens, channel by channel.
    Values and gates are f32 [T, groups_per_entry * head_dim], or index_dim for the keys.
    """
    if weights.compressor is None:
        return Pooled([], None)
    values, gates, *for_indexer = weights.compressor_inputs.project(ops, x)

    assert cache.compressed_kv is not None
    kv = cache.compressed_kv.recents(values, gates)
    ops.compress_kv(*kv, weights.compressor, cos_sin.group, cache.compressed_kv.paged, step)
    if weights.indexer is None:
        return Pooled([*kv], None)

    assert cache.keys is not None
    key_values, key_gates, index_weights = for_indexer
    keys = cache.keys.recents(key_values, key_gates)
    ops.compress_keys(*keys, weights.indexer.compressor, cos_sin.group, cache.keys.paged, step)
    return Pooled([*kv, *keys], index_weights)


# 4. Lightning indexer


def lightning_indexer(
    ops: Ops, latents: Latents, pooled: Pooled, cache: LayerCache, cos_sin: CosSin, step: Step
) -> Tensor:
    """Each token's best compressed KV entries, as i32 [T, index_top_k].

    An entry's score is the sum over the indexer's heads of weight * ReLU(query . key).
    """
    assert latents.index_q is not None
    assert pooled.index_weights is not None
    assert cache.keys is not None
    return ops.indexer_topk(
        latents.index_q, pooled.index_weights, cos_sin.token, cache.keys.paged, step
    )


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


def _overlap(
    ops: Ops,
    queries: Callable[[], Tensor],
    window: Callable[[], Recent],
    indexer: Callable[[], Tensor],
    *,
    has_indexer: bool,
) -> tuple[Tensor, Recent, Tensor | None]:
    """Run three independent steps on two branches, and give their results in the same order.

    The longer chain of kernels is the first branch, since only its launches overlap earlier ones.
    """
    if not has_indexer:
        q, kv = ops.fork_join(queries, window)
        return q, kv, None
    top_k, (kv, q) = ops.fork_join(indexer, lambda: (window(), queries()))
    return q, kv, top_k


def _beside_storing(
    ops: Ops, output: Callable[[], Tensor], recents: Sequence[Recent], step: Step
) -> Tensor:
    """Compute `output` while the step's window KV and compressor inputs go into their rings."""
    show_to_snapshots(recents, step)
    y, _ = ops.fork_join(output, partial(ops.store_window, recents, step))
    return y
