"""Attention over window KV and compressed KV, the compressor, and the lightning indexer.

The paper's Compressed Sparse Attention (CSA) is `attend` on the entries that the indexer chose. Its
Heavily Compressed Attention (HCA) is `attend` on all compressed entries. In both, one KV entry is
the key and the value of every head.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from finback.core.config import V4, Config, Sharing
from finback.ops.operands import Compressor, PagedKV, Recent, Step
from finback.ops.reference.kv_cache import Run, runs
from finback.ops.reference.rounding import Codec, rounded
from finback.ops.reference.vectors import hadamard, rms_norm, rope


def pool_groups(
    config: Config,
    values: Recent,
    gates: Recent,
    compressor: Compressor,
    cos_sin: Tensor,
    step: Step,
) -> Iterator[tuple[Run, Tensor, Tensor]]:
    """The compressor: pools each completed group of `ratio` tokens into one KV entry.

        entry = RoPE(RMSNorm(Σ softmax(gates + ape) * values))

    The softmax runs over the group's tokens, for each column. For each run that completes groups,
    this yields the run, the entries' numbers, and the entries before rounding, f32 [groups, width].
    """
    ratio, width = compressor.ratio, len(compressor.gain)
    for run in runs(step):
        completes = (run.positions + 1) % ratio == 0
        last = run.positions[completes]
        if len(last) == 0:
            continue
        members = 2 * ratio if compressor.overlaps else ratio
        positions = last[:, None] + torch.arange(1 - members, 1, device=last.device)
        value = run.recall(values, positions)  # C in the paper: [groups, members, columns]
        gate = run.recall(gates, positions) + compressor.ape[positions % ratio]  # Z + B
        gate = gate.masked_fill((positions < 0)[..., None], -math.inf)
        if compressor.overlaps:
            # The previous group gives the first half of its columns, and this one the second.
            value, gate = (
                torch.cat([both[:, :ratio, :width], both[:, ratio:, width:]], dim=1)
                for both in (value, gate)
            )
        pooled = (gate.softmax(1) * value).sum(1)  # [groups, width]
        pooled = compressor.gain * rms_norm(pooled, config.norm_eps)
        yield run, last // ratio, rope(pooled, cos_sin[run.rows][completes])


def pool(values: Recent, gates: Recent, ratio: int, step: Step) -> Tensor:
    """V4.1's compressor: Σ softmax(gates) * values over the group that each token completes."""
    pooled = values.fresh.new_zeros(values.fresh.shape)
    for run in runs(step):
        completes = (run.positions + 1) % ratio == 0
        members = torch.arange(1 - ratio, 1, device=completes.device)
        positions = run.positions[completes, None] + members
        shares = run.recall(gates, positions).softmax(1)  # [groups, ratio, head_dim]
        pooled[run.rows][completes] = (shares * run.recall(values, positions)).sum(1)
    return pooled


def index_scores(
    config: Config,
    queries: Tensor,
    weights: Tensor,
    cos_sin: Tensor,
    keys: PagedKV,
    step: Step,
    codec: Codec,
) -> Iterator[tuple[Run, Tensor]]:
    """The lightning indexer's score of each compressed entry s for each token t.

        I[t, s] = Σ over heads h of weights[t, h] * ReLU(q[t, h] · k[s])

    `queries` is [T, index_heads * index_dim], and `weights` is [T, index_heads]. For each run this
    yields f32 [T, N], with minus infinity where a key is not visible.
    """
    queries = queries.unflatten(1, (config.index_heads, config.index_dim))
    weights = weights / math.sqrt(config.index_dim * config.index_heads)
    for run in runs(step):
        k, visible = run.read(keys, codec)  # [N, index_dim], [T, N]
        q = rope(queries[run.rows], cos_sin[run.rows])
        q = rounded(hadamard(q) if config.architecture == V4 else q, codec)
        scores = (weights[run.rows, :, None] * (q @ k.T).relu()).sum(1)  # [T, N]
        yield run, scores.masked_fill(~visible, -math.inf)


def list_best(scores: Tensor, lists: Tensor) -> None:
    """Starts each row of `lists` with the columns of that row's best scores, in rising order."""
    best = scores.argsort(dim=1, descending=True, stable=True)[:, : lists.shape[1]]
    lists[:, : best.shape[1]] = best.sort(dim=1).values.int()


def block_scores(scores: Tensor, visible: Tensor) -> Tensor:
    """Each block's best score, from [T, N], and infinity for the newest that a token sees.

    `visible` is the number of entries that each token sees, as [T].
    """
    size = Sharing.block_entries
    padded = torch.nn.functional.pad(scores, (0, -scores.shape[1] % size), value=-math.inf)
    best = padded.view(len(scores), padded.shape[1] // size, size).amax(2)
    newest = torch.arange(best.shape[1], device=best.device) == (visible[:, None] - 1) // size
    return best.masked_fill(newest, math.inf)


def among_candidates(scores: Tensor, visible: Tensor, candidates: Tensor) -> Tensor:
    """Sets the scores [T, N] outside of each token's candidate blocks to minus infinity."""
    size, count = Sharing.block_entries, scores.shape[1]
    firsts = torch.arange(0, count, size, device=scores.device)
    allowed = _only_chosen(firsts < visible[:, None], candidates)
    return scores.masked_fill(~allowed.repeat_interleave(size, dim=1)[:, :count], -math.inf)


def attend(
    config: Config,
    queries: Tensor,
    sinks: Tensor,
    cos_sin: Tensor,
    window: Recent,
    compressed: PagedKV | None,
    chosen: Tensor | None,
    step: Step,
    codec: Codec,
    causal: bool = True,
) -> Tensor:
    """Multi-query attention with a sink for each head, over window KV and compressed KV.

        o = RoPE⁻¹(softmax([q · kv / √head_dim, sink]) · kv),  q = RoPE(RMSNorm(queries))

    `queries` and the result are f32 [T, heads * head_dim], and `sinks` is [heads]. `chosen` is the
    indexer's i32 [T, top_k], or None to attend to every visible entry. V4.1 has no RMSNorm here.
    """
    outputs = []
    for run in runs(step):
        kv, visible = _window_of(run, window, config.window, causal)  # [N, head_dim], [T, N]
        if compressed is not None:
            compressed_kv, allowed = run.read(compressed, codec)
            if chosen is not None:
                allowed = _only_chosen(allowed, chosen[run.rows])
            kv = torch.cat([kv, compressed_kv])
            visible = torch.cat([visible, allowed], dim=1)

        q = queries[run.rows].unflatten(1, (config.heads, config.head_dim))
        if config.architecture == V4:
            q = rms_norm(q, config.norm_eps)
        q = rope(q, cos_sin[run.rows])  # [T, heads, head_dim]
        scores = q @ kv.T / math.sqrt(config.head_dim)  # [T, heads, N]
        scores = scores.masked_fill(~visible[:, None], -math.inf)
        # The sink counts in the softmax's denominator, but has no value.
        scores = torch.cat([scores, sinks.expand(len(q), -1)[..., None]], dim=2)
        o = scores.softmax(2)[..., :-1] @ kv  # [T, heads, head_dim]
        # The values carry the keys' RoPE, so undoing the query's leaves only relative positions.
        outputs.append(rope(o, cos_sin[run.rows], inverse=True).flatten(1))
    return torch.cat(outputs)


def _window_of(run: Run, window: Recent, size: int, causal: bool) -> tuple[Tensor, Tensor]:
    """The window KV that a run's tokens see, f32 [N, head_dim], and its mask, bool [T, N]."""
    if causal:
        oldest, stop = run.stop - len(run.positions) - size + 1, run.stop
    else:
        oldest, stop = run.span.start - size, run.span.stop
    positions = torch.arange(max(0, oldest), stop, device=run.positions.device)
    age = run.positions[:, None] - positions
    visible = (age >= 0) & (age < size) if causal else torch.ones_like(age, dtype=torch.bool)
    return run.recall(window, positions), visible


def _only_chosen(visible: Tensor, chosen: Tensor) -> Tensor:
    """Narrows a mask [T, N] to the entries that the indexer listed in `chosen` [T, top_k]."""
    count = visible.shape[1]
    listed = torch.arange(chosen.shape[1], device=chosen.device) < visible.sum(1, keepdim=True)
    marks = visible.new_zeros(len(visible), count + 1)  # the last column takes unlisted entries
    return marks.scatter(1, torch.where(listed, chosen, count).long(), True)[:, :count]
