"""One attention sub-layer of V4.1, in which runs of layers share compressed KV and its choice.

Queries, the window, the sinks and the output are V4's, in `model/attention.py`, which explains the
notation. What differs:

- Only a *source* layer makes compressed KV entries, and their indexer keys come from the entries.
- Only some layers run an indexer. The layers up to the next one attend to the same top k.
- The last source also picks *candidates*, to which the indexers after it are confined.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from finback.model.attention import (
    beside_storing,
    grouped_output,
    index_queries,
    low_rank_queries,
    query_latent,
    shared_kv,
)
from finback.model.kv_cache import LayerCache
from finback.model.rope import CosSin
from finback.model.weights import Attention, Layer
from finback.ops.interface import V41Ops
from finback.ops.operands import Recent, Step


@dataclass
class Shared:
    """What the latest source and indexer have left for the layers after them, in one step."""

    source: LayerCache | None = None  # has the pages of compressed KV and of keys
    kv: Tensor | None = None  # u8 [T, bytes]: the entry that each token completes, if it does
    keys: Tensor | None = None  # u8 [T, bytes]: that entry's key
    top_k: Tensor | None = None  # i32 [T, index_top_k]
    candidates: Tensor | None = None  # i32 [T, candidate_blocks]

    def store_entries(self, ops: V41Ops, step: Step) -> None:
        """Append the step's entries and keys to the source's pages."""
        assert self.source is not None
        for entries, cache in ((self.kv, self.source.compressed_kv), (self.keys, self.source.keys)):
            assert entries is not None
            assert cache is not None
            ops.store_entries(entries, cache.paged, step)


def attention(
    ops: V41Ops,
    x: Tensor,
    layer: Layer,
    cache: LayerCache,
    shared: Shared,
    cos_sin: CosSin,
    step: Step,
) -> Tensor:
    """Attend, and add the step's tokens to the KV cache: input [T, D] -> f32 [T, D]."""
    weights = layer.attention

    def latents() -> tuple[Recent, Tensor]:
        q_a, kv = weights.wq_a_wkv.project(ops, x)
        return shared_kv(ops, kv, weights, cache, cos_sin), query_latent(ops, q_a, weights)

    pending: Sequence[Recent] = ()
    if weights.indexer is None:
        window, c = latents()
        q = low_rank_queries(ops, c, weights)
    else:
        compressing = partial(compress, ops, x, weights, cache, shared, cos_sin, step)
        from_latents, compressed = ops.fork_join(latents, compressing)
        (window, c), (pending, index_weights) = from_latents, compressed
        choosing = partial(choose, ops, c, index_weights, layer, shared, cos_sin, step)
        _, q = ops.fork_join(choosing, partial(low_rank_queries, ops, c, weights))

    paged = top_k = None
    if layer.spec.attention.compresses:
        assert shared.source is not None
        assert shared.source.compressed_kv is not None
        paged, top_k = shared.source.compressed_kv.paged, shared.top_k
    o = ops.attend(
        q, weights.sinks, cos_sin.token, window, paged, top_k, step, causal=weights.causal
    )
    del q  # It is a long step's largest tensor.
    output = partial(grouped_output, ops, o, weights)
    return beside_storing(ops, output, [window, *pending], step) if weights.causal else output()


def compress(
    ops: V41Ops,
    x: Tensor,
    weights: Attention,
    cache: LayerCache,
    shared: Shared,
    cos_sin: CosSin,
    step: Step,
) -> tuple[Sequence[Recent], Tensor]:
    """In a source layer, append an entry and its key for each group that the step completes.

        latent = N(sum of softmax(gates) * values),  entry = R(latent),  key = R(N(wk latent))

    With one token to a group there are no gates. Returns the values and gates that an unfinished
    group must keep, and the indexer's head weights f32 [T, index_heads], from the same GEMM.
    """
    *inputs, index_weights = weights.compressor_inputs.project(ops, x)
    if (source := weights.source) is None:
        return (), index_weights
    assert cache.compressed_kv is not None
    pending: Sequence[Recent] = ()
    if (ratio := cache.compressed_kv.paged.ratio) == 1:
        [pooled] = inputs
    else:
        pending = values, gates = cache.compressed_kv.recents(*inputs)
        pooled = ops.pool(values, gates, ratio, step)
    key = ops.linear(ops.rms_norm(pooled, source.norm), source.wk)
    shared.source = cache
    shared.kv = ops.encode_kv(pooled, source.norm, cos_sin.group)
    shared.keys = ops.encode_keys(key, source.k_norm, cos_sin.group)
    shared.store_entries(ops, step)
    return pending, index_weights


def choose(
    ops: V41Ops,
    c: Tensor,
    index_weights: Tensor,
    layer: Layer,
    shared: Shared,
    cos_sin: CosSin,
    step: Step,
) -> None:
    """Run the lightning indexer, with this layer's own queries on the source's keys."""
    assert shared.source is not None
    assert shared.source.keys is not None
    index_q = index_queries(ops, c, layer.attention)
    operands = index_q, index_weights, cos_sin.token, shared.source.keys.paged, step
    if layer.spec.candidates_from is not None:
        assert shared.candidates is not None
        shared.top_k = ops.indexer_topk_among(*operands, shared.candidates)
    elif layer.spec.starts_decoder:
        shared.top_k, shared.candidates = ops.indexer_candidates(*operands)
    else:
        shared.top_k = ops.indexer_topk(*operands)
