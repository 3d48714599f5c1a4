"""What a call of each op must move and multiply, whatever kernel serves it.

Every operand counts once, so these are lower bounds: scratch, and whatever a kernel reads twice,
show up as a smaller share of the limit. Nothing here waits for the device until `weight_bytes`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from finback.core.batch import Batch
from finback.model.forward import Transformer
from finback.model.kv_layout import SPARE_POSITIONS
from finback.ops.operands import (
    Compressor,
    Experts,
    HyperConnection,
    Matrix,
    PagedKV,
    Recent,
    Residual,
    Routing,
)


@dataclass(frozen=True)
class Work:
    variant: str = ""  # tells apart the uses of one op
    other_bytes: int = 0  # activations and state
    flops: int = 0
    weights: int = 0  # bytes; with `chosen`, of one expert
    chosen: Tensor | None = None

    def weight_bytes(self) -> int:
        return self.weights * (1 if self.chosen is None else len(self.chosen.unique()))


class Formulas:
    """A method for each op that a step calls. It takes the op's result, then its arguments."""

    def __init__(self, model: Transformer, batch: Batch) -> None:
        self._roles = _roles(model)
        # For each span, the length of the sequence through each of its tokens.
        self._lengths = [np.arange(span.start, span.end) + 1 for span in batch]

    def embed(self, out: Tensor, table: Matrix, tokens: Tensor) -> Work:
        rows = table.format.nbytes((len(tokens), table.shape[2]))
        return Work(other_bytes=out.nbytes, weights=rows)

    def hc_pre(self, out: tuple[Tensor, Residual], residual: Residual, hc: HyperConnection) -> Work:
        hidden = self.hc_post(residual.hidden, residual).other_bytes or residual.hidden.nbytes
        flops = 2 * len(residual.hidden) * hc.fn.numel()
        return Work("", hidden + out[0].nbytes, flops, hc.fn.nbytes + hc.gain.nbytes)

    def hc_post(self, out: Tensor, residual: Residual) -> Work:
        if residual.mixing is None:
            return Work()
        return Work(other_bytes=2 * out.nbytes + sum(each.nbytes for each in residual.outputs))

    def linear(self, out: Tensor, x: Tensor, matrix: Matrix, **_: object) -> Work:
        return Work(
            f"{self._roles[id(matrix)]} {matrix.format.name}",
            other_bytes=x.nbytes + out.nbytes,
            flops=2 * len(x) * math.prod(matrix.shape),
            weights=matrix.format.nbytes(matrix.shape),
        )

    def rms_norm(self, out: Tensor, x: Tensor, gain: Tensor, *_: object) -> Work:
        return Work(other_bytes=x.nbytes + out.nbytes, weights=gain.nbytes)

    window_kv = rms_norm

    def compress_kv(
        self,
        out: None,
        values: Recent,
        gates: Recent,
        compressor: Compressor,
        cos_sin: Tensor,
        rows: PagedKV,
        *_: object,
    ) -> Work:
        groups = sum(int((lengths % rows.ratio == 0).sum()) for lengths in self._lengths)
        pooled = rows.ratio * (_row_bytes(values.ring) + _row_bytes(gates.ring))
        return Work(other_bytes=groups * (pooled + _paged_row_bytes(rows)))

    compress_keys = compress_kv

    def indexer_topk(
        self,
        out: Tensor,
        queries: Tensor,
        weights: Tensor,
        cos_sin: Tensor,
        keys: PagedKV,
        *_: object,
    ) -> Work:
        moved, pairs = queries.nbytes + weights.nbytes + out.nbytes, 0
        for lengths in self._lengths:
            visible = lengths // keys.ratio
            scored = visible * (visible > out.shape[1])  # with no more than top_k, all are chosen
            moved += int(scored[-1]) * _paged_row_bytes(keys)
            pairs += int(scored.sum())
        return Work("", moved, 2 * pairs * queries.shape[1])

    def attend(
        self,
        out: Tensor,
        queries: Tensor,
        sinks: Tensor,
        cos_sin: Tensor,
        window: Recent,
        rows: PagedKV | None,
        chosen: Tensor | None,
        *_: object,
        **__: object,
    ) -> Work:
        size = window.ring.shape[1] - SPARE_POSITIONS
        moved, pairs = queries.nbytes + out.nbytes, 0
        for lengths in self._lengths:
            moved += min(int(lengths[-1]), size + len(lengths) - 1) * _row_bytes(window.ring)
            pairs += int(lengths.clip(max=size).sum())
            if rows:
                visible = lengths // rows.ratio
                used = int((visible if chosen is None else visible.clip(max=chosen.shape[1])).sum())
                moved += min(int(visible[-1]), used) * _paged_row_bytes(rows)
                pairs += used
        variant = "window" if rows is None else "all rows" if chosen is None else "chosen rows"
        return Work(variant, moved, 4 * pairs * queries.shape[1])  # scores, then their sum of rows

    def store_window(self, out: None, recents: Sequence[Recent], *_: object) -> Work:
        kept = (
            min(len(lengths), recent.ring.shape[1]) * _row_bytes(recent.ring)
            for recent in recents
            for lengths in self._lengths
        )
        return Work(other_bytes=2 * sum(kept))

    def route(self, out: Routing, logits: Tensor, *_: object) -> Work:
        return Work(other_bytes=logits.nbytes + out.experts.nbytes + out.weights.nbytes)

    def moe(self, out: Tensor, x: Tensor, weights: Experts, routing: Routing | None) -> Work:
        matrices = (weights.gate, weights.up, weights.down)
        formats = "/".join(dict.fromkeys(matrix.format.name for matrix in matrices))
        jobs = routing.experts.numel() if routing else len(x)
        return Work(
            f"{'routed' if routing else 'shared'} {formats}",
            other_bytes=x.nbytes + out.nbytes,
            flops=2 * jobs * sum(math.prod(matrix.shape[1:]) for matrix in matrices),
            weights=sum(matrix.format.nbytes(matrix.shape[1:]) for matrix in matrices),
            chosen=routing.experts if routing else None,
        )

    def sample(self, out: Tensor, logits: Tensor, *_: object) -> Work:
        return Work(other_bytes=logits.nbytes + out.nbytes)


def _roles(model: Transformer) -> dict[int, str]:
    """A name for each matrix that is projected by, under its `id`."""
    named = [(model.head.output, "head")] if model.head else []
    for layer, _ in model.layers:
        own = layer.attention
        named += [(matrix, "q_a, kv") for matrix, _ in own.latents.joined]
        named += [(matrix, "compressors") for matrix, _ in own.pooling.joined]
        named += [(own.indexer.queries, "indexer")] if own.indexer else []
        named += [(own.q_b, "q_b"), (own.output_a, "output_a"), (own.output_b, "output_b")]
        named += [(layer.scores, "router")]
    return {id(matrix): role for matrix, role in named}


def _row_bytes(rows: Tensor) -> int:
    return rows.shape[-1] * rows.element_size()


def _paged_row_bytes(rows: PagedKV) -> int:
    return _row_bytes(rows.values) + _row_bytes(rows.exponents)
