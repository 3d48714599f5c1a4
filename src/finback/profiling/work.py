"""What a call of each op must move and multiply, whatever kernel serves it.

Every operand counts once, so these are lower bounds: scratch, and whatever a kernel reads twice,
show up as a smaller share of the limit. Nothing here waits for the device until `weight_bytes`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from finback.core.batch import Batch
from finback.core.config import Sharing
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
    Step,
)


@dataclass(frozen=True)
class Work:
    """The bytes and FLOPs of one call of an op."""

    variant: str = ""  # tells apart the uses of one op
    other_bytes: int = 0  # activations and the KV cache
    flops: int = 0
    weights: int = 0  # bytes; with `chosen`, of one expert
    chosen: Tensor | None = None

    def weight_bytes(self) -> int:
        """The size of the weights read, with each chosen expert counted once."""
        return self.weights * (1 if self.chosen is None else len(self.chosen.unique()))


class Formulas:
    """The `Work` of a step's ops. Each method takes its op's result, then the op's arguments."""

    def __init__(self, model: Transformer, batch: Batch) -> None:
        self._roles = _roles(model)
        # For each span, the length of the sequence through each of its tokens.
        self._lengths = [np.arange(span.start, span.end) + 1 for span in batch]

    def embed(self, out: Tensor, table: Matrix, tokens: Tensor) -> Work:
        weights = table.format.nbytes((len(tokens), table.shape[2]))
        return Work(other_bytes=out.nbytes, weights=weights)

    def hc_pre(self, out: tuple[Tensor, Residual], residual: Residual, hc: HyperConnection) -> Work:
        hidden = self.hc_post(residual.hidden, residual).other_bytes or residual.hidden.nbytes
        fn = hc.fn[: _rows_for_input(residual)] if out[1].mixing is None else hc.fn
        flops = 2 * len(residual.hidden) * fn.numel()
        return Work("", hidden + out[0].nbytes, flops, fn.nbytes + hc.gain.nbytes)

    def hc_mixing(self, out: Residual, residual: Residual, hc: HyperConnection) -> Work:
        if residual.mixing is not None:  # `hc_pre` has done it
            return Work()
        fn = hc.fn[_rows_for_input(residual) :]
        return Work("", residual.hidden.nbytes, 2 * len(residual.hidden) * fn.numel(), fn.nbytes)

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

    window_kv = encode_kv = encode_keys = rms_norm

    def compress_kv(
        self,
        out: None,
        values: Recent,
        gates: Recent,
        compressor: Compressor,
        cos_sin: Tensor,
        kv: PagedKV,
        *_: object,
    ) -> Work:
        pooled = kv.ratio * (_entry_bytes(values.ring) + _entry_bytes(gates.ring))
        return Work(other_bytes=self._groups(kv.ratio) * (pooled + _paged_entry_bytes(kv)))

    compress_keys = compress_kv

    def indexer_topk(
        self,
        out: Tensor,
        queries: Tensor,
        weights: Tensor,
        cos_sin: Tensor,
        keys: PagedKV,
        step: Step,
        candidates: Tensor | None = None,
    ) -> Work:
        moved, pairs = queries.nbytes + weights.nbytes + out.nbytes, 0
        for lengths in self._lengths:
            visible = lengths // keys.ratio
            if candidates is not None:
                visible = visible.clip(max=candidates.shape[1] * Sharing.block_entries)
            # A token that sees no more than top_k entries takes them all, and scores none.
            scored = np.where(visible > out.shape[1], visible, 0)
            moved += int(scored[-1]) * _paged_entry_bytes(keys)
            pairs += int(scored.sum())
        return Work("", moved, 2 * pairs * queries.shape[1])

    indexer_topk_among = indexer_topk

    def indexer_candidates(self, out: tuple[Tensor, Tensor], *operands: Any) -> Work:
        work = self.indexer_topk(out[0], *operands)
        return replace(work, other_bytes=work.other_bytes + out[1].nbytes)

    def attend(
        self,
        out: Tensor,
        queries: Tensor,
        sinks: Tensor,
        cos_sin: Tensor,
        window: Recent,
        kv: PagedKV | None,
        chosen: Tensor | None,
        *_: object,
        **__: object,
    ) -> Work:
        size = window.ring.shape[1] - SPARE_POSITIONS
        moved, pairs = queries.nbytes + out.nbytes, 0
        for lengths in self._lengths:
            moved += min(int(lengths[-1]), size + len(lengths) - 1) * _entry_bytes(window.ring)
            pairs += int(lengths.clip(max=size).sum())
            if kv:
                visible = lengths // kv.ratio
                used = int((visible if chosen is None else visible.clip(max=chosen.shape[1])).sum())
                moved += min(int(visible[-1]), used) * _paged_entry_bytes(kv)
                pairs += used
        # Scripts read these names in the JSON, where a "row" is a compressed KV entry.
        if kv is None:
            variant = "window"
        elif chosen is None:
            variant = "all rows"
        else:
            variant = "chosen rows"
        # Each pair takes a dot product for its score, and as much again for the weighted sum.
        return Work(variant, moved, 4 * pairs * queries.shape[1])

    def store_window(self, out: None, recents: Sequence[Recent], *_: object) -> Work:
        kept = (
            min(len(lengths), recent.ring.shape[1]) * _entry_bytes(recent.ring)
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

    def pool(self, out: Tensor, values: Recent, gates: Recent, ratio: int, *_: object) -> Work:
        pooled = ratio * (_entry_bytes(values.ring) + _entry_bytes(gates.ring))
        return Work(other_bytes=self._groups(ratio) * pooled + out.nbytes)

    def store_entries(self, out: None, entries: Tensor, paged: PagedKV, *_: object) -> Work:
        return Work(other_bytes=2 * self._groups(paged.ratio) * _paged_entry_bytes(paged))

    def engram_rows(self, out: Tensor, tokens: Recent, *_: object) -> Work:
        return Work(other_bytes=tokens.fresh.nbytes + out.nbytes)

    def engram_gate(self, out: Tensor, hidden: Tensor, kv: Tensor, gain: Tensor) -> Work:
        return Work(other_bytes=hidden.nbytes + kv.nbytes + out.nbytes, weights=gain.nbytes)

    def as_input(self, out: Tensor, x: Tensor) -> Work:
        return Work(other_bytes=0 if out is x else x.nbytes + out.nbytes)

    def _groups(self, ratio: int) -> int:
        """The number of groups of so many tokens that the step completes."""
        return sum(int((lengths % ratio == 0).sum()) for lengths in self._lengths)


def _rows_for_input(residual: Residual) -> int:
    """The rows of `HyperConnection.fn` that a sub-layer's own input needs: in V4.1, none."""
    return residual.hidden.shape[1] if residual.pre is None else 0


def _roles(model: Transformer) -> dict[int, str]:
    """The report's name for each matrix that `Ops.linear` is given, under the matrix's `id`."""
    named = [(model.head.output, "head")] if model.head else []
    for layer, _ in model.layers:
        weights = layer.attention
        named += [(fused.matrix, "q_a, kv") for fused in weights.wq_a_wkv.matrices]
        named += [(fused.matrix, "compressors") for fused in weights.compressor_inputs.matrices]
        if weights.indexer:
            named.append((weights.indexer.wq_b, "indexer"))
        if weights.source:
            named.append((weights.source.wk, "keys"))
        if layer.engram:
            named.append((layer.engram.wkv, "engram"))
        named += [(weights.wq_b, "q_b"), (weights.wo_a, "output_a"), (weights.wo_b, "output_b")]
        named.append((layer.router_gate, "router"))
    return {id(matrix): role for matrix, role in named}


def _entry_bytes(entries: Tensor) -> int:
    return entries.shape[-1] * entries.element_size()


def _paged_entry_bytes(paged: PagedKV) -> int:
    return _entry_bytes(paged.values) + _entry_bytes(paged.exponents)
