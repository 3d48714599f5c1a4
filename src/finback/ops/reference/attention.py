"""Attention over a window and compressed rows, the pooling that makes them, and the indexer."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from finback.core.config import Config
from finback.ops.operands import Compressor, PagedKV, Recent, Step
from finback.ops.reference.rounding import Codec, rounded
from finback.ops.reference.state import Run, runs
from finback.ops.reference.vectors import hadamard, rms_norm, rotate


def pool_groups(
    config: Config,
    values: Recent,
    gates: Recent,
    compressor: Compressor,
    cos_sin: Tensor,
    step: Step,
) -> Iterator[tuple[Run, Tensor, Tensor]]:
    """For each run that completes groups: their numbers, and their rows before rounding."""
    ratio, width = compressor.ratio, len(compressor.gain)
    for run in runs(step):
        completes = (run.positions + 1) % ratio == 0
        last = run.positions[completes]
        if len(last) == 0:
            continue
        members = 2 * ratio if compressor.overlaps else ratio
        positions = last[:, None] + torch.arange(1 - members, 1, device=last.device)
        value = run.recall(values, positions)
        gate = run.recall(gates, positions) + compressor.ape[positions % ratio]
        gate = gate.masked_fill((positions < 0)[..., None], -math.inf)
        if compressor.overlaps:
            value, gate = (
                torch.cat([both[:, :ratio, :width], both[:, ratio:, width:]], dim=1)
                for both in (value, gate)
            )
        pooled = compressor.gain * rms_norm((gate.softmax(1) * value).sum(1), config.norm_eps)
        yield run, last // ratio, rotate(pooled, cos_sin[run.rows][completes])


def index_scores(
    config: Config,
    queries: Tensor,
    weights: Tensor,
    cos_sin: Tensor,
    keys: PagedKV,
    step: Step,
    codec: Codec,
) -> Iterator[tuple[Run, Tensor]]:
    """For each run, f32 [rows, keys], with minus infinity where a key is not visible."""
    queries = queries.unflatten(1, (config.index_heads, config.index_dim))
    weights = weights / math.sqrt(config.index_dim * config.index_heads)
    for run in runs(step):
        stored, visible = run.read(keys, codec)
        query = rounded(hadamard(rotate(queries[run.rows], cos_sin[run.rows])), codec)
        scores = (weights[run.rows, :, None] * (query @ stored.T).relu()).sum(1)
        yield run, scores.masked_fill(~visible, -math.inf)


def attend(
    config: Config,
    queries: Tensor,
    sinks: Tensor,
    cos_sin: Tensor,
    window: Recent,
    rows: PagedKV | None,
    chosen: Tensor | None,
    step: Step,
    codec: Codec,
    causal: bool = True,
) -> Tensor:
    outputs = []
    for run in runs(step):
        seen, visible = _window_of(run, window, config.window, causal)
        if rows is not None:
            compressed, allowed = run.read(rows, codec)
            if chosen is not None:
                allowed = _only_chosen(allowed, chosen[run.rows])
            seen, visible = torch.cat([seen, compressed]), torch.cat([visible, allowed], dim=1)

        query = queries[run.rows].unflatten(1, (config.heads, config.head_dim))
        query = rotate(rms_norm(query, config.norm_eps), cos_sin[run.rows])
        scores = query @ seen.T / math.sqrt(config.head_dim)
        scores = scores.masked_fill(~visible[:, None], -math.inf)
        # The sink takes a share of the softmax and has no value.
        scores = torch.cat([scores, sinks.expand(len(query), -1)[..., None]], dim=2)
        mixed = scores.softmax(2)[..., :-1] @ seen
        outputs.append(rotate(mixed, cos_sin[run.rows], backwards=True).flatten(1))
    return torch.cat(outputs)


def _window_of(run: Run, window: Recent, size: int, causal: bool) -> tuple[Tensor, Tensor]:
    """The window rows that any of a run's tokens sees, and bool [rows, n]: which each sees."""
    if causal:
        oldest, stop = run.stop - len(run.positions) - size + 1, run.stop
    else:
        oldest, stop = run.span.start - size, run.span.stop
    positions = torch.arange(max(0, oldest), stop, device=run.positions.device)
    age = run.positions[:, None] - positions
    visible = (age >= 0) & (age < size) if causal else torch.ones_like(age, dtype=torch.bool)
    return run.recall(window, positions), visible


def _only_chosen(visible: Tensor, chosen: Tensor) -> Tensor:
    count = visible.shape[1]
    listed = torch.arange(chosen.shape[1], device=chosen.device) < visible.sum(1, keepdim=True)
    marks = visible.new_zeros(len(visible), count + 1)  # the last column takes unlisted entries
    return marks.scatter(1, torch.where(listed, chosen, count).long(), True)[:, :count]
