"""Stands in for a backend's `Ops`, and compares each call with the reference on the same operands.

Only the backend's results go on, so errors do not add up, and the first mismatch names its op.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from finback.core.config import V41, Config, Sharing
from finback.ops.interface import V41Ops
from finback.ops.operands import (
    Compressor,
    Experts,
    Held,
    HyperConnection,
    Matrix,
    NgramHash,
    PagedKV,
    Recent,
    Residual,
    Router,
    Routing,
    SamplingBatch,
    Step,
)
from finback.ops.reference import experts as reference_experts
from finback.ops.reference.backend import ReferenceOps
from finback.ops.reference.blocks import Decoder
from finback.ops.reference.rounding import Codec, Fp4Entries, Fp4Keys, Fp8Entries

# The limits of the worst row's relative error. Each is a few times what its roundings explain.
F32_ERROR = 1e-3
F16_ERROR = 6e-3
EXPERT_ERROR = 4e-2  # an int8 code that goes the other way can move many of the SwiGLU's
ROUNDED_ERROR = 0.25  # so may an FP4 code, or the scale of its block

# The limits of the share of choices that may differ, as near-ties and roundings make a few do.
ROUNDED_SHARE, MIN_ROUNDED_VALUES = 0.01, 4096
ROUTING_SHARE, MIN_ROUTED_TOKENS = 0.01, 200
TOP_K_SHARE = 0.1


@dataclass(frozen=True)
class Comparison:
    """How far one call's results were from the reference's, by one measure."""

    op: str
    num_tokens: int
    error: float
    limit: float

    def __str__(self) -> str:
        return (
            f"{self.op} differs from its reference by {self.error:.2g} in a step of "
            f"{self.num_tokens:,} tokens, where the limit is {self.limit:.2g}"
        )


class MismatchError(Exception):
    """A kernel gave a wrong result. Its argument is the `Comparison`."""


class CheckedOps:
    """An `Ops` whose calls raise `MismatchError` if `kernels` disagrees with the reference.

    `stored` gives a packed matrix in a file's order, as `RandomWeights.stored` does.
    """

    def __init__(
        self,
        kernels: V41Ops,
        config: Config,
        device: torch.device,
        stored: Callable[[Matrix], Matrix],
    ) -> None:
        self.worst: dict[str, Comparison] = {}  # by op: the one nearest to its limit
        self._kernels = kernels
        self._reference = ReferenceOps(config, device)
        self._decoder = Decoder(device)
        self._kv_codec = Fp4Entries() if config.architecture == V41 else Fp8Entries(config.rope_dim)
        self._stored = stored

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernels, name)

    def hc_pre(self, residual: Residual, hc: HyperConnection) -> tuple[Tensor, Residual]:
        expected_x, expected = self._reference.hc_pre(_widened(residual), hc)
        x, found = self._kernels.hc_pre(residual, hc)
        self._compare("hc_pre", x, expected_x, F16_ERROR)
        self._compare("hc_pre", found.hidden, expected.hidden, F32_ERROR)
        return x, found

    def hc_mixing(self, residual: Residual, hc: HyperConnection) -> Residual:
        _, expected = self._reference.hc_pre(Residual(residual.hidden, pre=residual.pre), hc)
        found = self._kernels.hc_mixing(residual, hc)
        assert found.mixing is not None
        assert expected.mixing is not None
        self._compare("hc_mixing", found.mixing, expected.mixing, F32_ERROR)
        if expected.pre is not None:
            assert found.pre is not None
            self._compare("hc_mixing", found.pre, expected.pre, F32_ERROR)
        return found

    def hc_post(self, residual: Residual) -> Tensor:
        expected = self._reference.hc_post(_widened(residual))
        return self._compare("hc_post", self._kernels.hc_post(residual), expected, F32_ERROR)

    def linear(self, x: Tensor, matrix: Matrix, *, as_input: bool = False) -> Tensor:
        stored = self._stored(matrix)
        expected = self._reference.linear(x.float(), stored)
        found = self._kernels.linear(x, matrix, as_input=as_input)
        return self._compare(f"linear ({stored.format.name})", found, expected, F16_ERROR)

    def rms_norm(self, x: Tensor, gain: Tensor) -> Tensor:
        expected = self._reference.rms_norm(x, gain)
        return self._compare("rms_norm", self._kernels.rms_norm(x, gain), expected, F16_ERROR)

    def window_kv(self, kv: Tensor, gain: Tensor, cos_sin: Tensor) -> Tensor:
        found = self._kernels.window_kv(kv, gain, cos_sin)
        expected = self._reference.window_kv(kv, gain, cos_sin)
        self._compare_rounded("window_kv", len(kv), found, expected, expected.numel())
        return found

    def compress_kv(self, *operands: Any) -> None:
        self._compress("compress_kv", self._kv_codec, *operands)

    def compress_keys(self, *operands: Any) -> None:
        self._compress("compress_keys", Fp4Keys(), *operands)

    def indexer_topk(
        self, queries: Tensor, weights: Tensor, cos_sin: Tensor, keys: PagedKV, step: Step
    ) -> Tensor:
        expected = self._reference.indexer_topk(queries.float(), weights, cos_sin, keys, step)
        found = self._kernels.indexer_topk(queries, weights, cos_sin, keys, step)
        return self._compare_lists("indexer_topk", found, expected, _visible(keys, step))

    def attend(self, queries: Tensor, *operands: Any, causal: bool = True) -> Tensor:
        expected = self._reference.attend(queries.float(), *operands, causal=causal)
        found = self._kernels.attend(queries, *operands, causal=causal)
        return self._compare("attend", found, expected, F16_ERROR)

    def store_window(self, recents: Sequence[Recent], step: Step) -> None:
        copies = [Recent(recent.fresh, recent.ring.clone()) for recent in recents]
        self._reference.store_window(copies, step)
        self._kernels.store_window(recents, step)
        for found, expected in zip(recents, copies, strict=True):
            differs = found.ring.view(torch.uint8) != expected.ring.view(torch.uint8)
            self._note(Comparison("store_window", len(step.tokens), _share(differs), 0.0))

    def route(self, logits: Tensor, router: Router, tokens: Tensor) -> Routing:
        found = self._kernels.route(logits, router, tokens)
        expected = self._reference.route(logits, router, tokens)
        differs = (found.experts != expected.experts).any(1)
        exist = bool(((found.experts >= 0) & (found.experts < logits.shape[1])).all())
        error = _share(differs, MIN_ROUTED_TOKENS) if exist else math.inf
        self._note(Comparison("route", len(logits), error, ROUTING_SHARE))
        rows = torch.arange(len(logits), device=logits.device)
        weights = self._reference.route(logits, Router(None, found.experts), rows).weights
        self._compare("route", found.weights, weights, F32_ERROR)
        return found

    def moe(self, x: Tensor, weights: Experts, routing: Routing | None) -> Tensor:
        found = self._kernels.moe(x, weights, routing)
        gate, up, down = map(self._stored, (weights.gate, weights.up, weights.down))
        stored, kind = Experts(gate, up, down, weights.limit), "routed" if routing else "shared"
        if routing:
            routing = replace(routing, experts=routing.experts % stored.count)

        def error(*, int8: bool) -> float:
            expected = reference_experts.moe(self._decoder, x.float(), stored, routing, int8=int8)
            return _error(found.flatten(0, 1), expected.flatten(0, 1))

        # A backend is free to round the inputs to int8.
        least = min(error(int8=False), error(int8=True))
        formats = ", ".join(dict.fromkeys(each.format.name for each in (gate, up, down)))
        self._note(Comparison(f"{kind} moe ({formats})", len(x), least, EXPERT_ERROR))
        return found

    def sum_parts(self, parts: Tensor, held: Held | None = None) -> Tensor:
        expected = self._reference.sum_parts(parts.float(), held)
        return self._compare("sum_parts", self._kernels.sum_parts(parts, held), expected, F32_ERROR)

    def sample(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        found = self._kernels.sample(logits, batch)
        differs = found != self._reference.sample(logits, batch)
        self._note(Comparison("sample", len(logits), _share(differs), 0.0))
        return found

    # These are V4.1's.

    def pool(self, *operands: Any) -> Tensor:
        expected = self._reference.pool(*operands)
        return self._compare("pool", self._kernels.pool(*operands), expected, F32_ERROR)

    def encode_kv(self, x: Tensor, gain: Tensor, cos_sin: Tensor) -> Tensor:
        return self._encode("encode_kv", self._kv_codec, x, gain, cos_sin)

    def encode_keys(self, x: Tensor, gain: Tensor, cos_sin: Tensor) -> Tensor:
        return self._encode("encode_keys", Fp4Keys(), x, gain, cos_sin)

    def store_entries(self, entries: Tensor, paged: PagedKV, step: Step) -> None:
        copy = _copy_of(paged)
        self._reference.store_entries(entries, copy, step)
        self._kernels.store_entries(entries, paged, step)
        self._note(Comparison("store_entries", len(entries), _share(_differing(paged, copy)), 0.0))

    def indexer_candidates(
        self, queries: Tensor, weights: Tensor, cos_sin: Tensor, keys: PagedKV, step: Step
    ) -> tuple[Tensor, Tensor]:
        op, operands = "indexer_candidates", (weights, cos_sin, keys, step)
        expected, expected_candidates = self._reference.indexer_candidates(
            queries.float(), *operands
        )
        found, candidates = self._kernels.indexer_candidates(queries, *operands)
        visible = _visible(keys, step)
        blocks = (visible - 1) // Sharing.block_entries + 1
        self._compare_lists(op, found, expected, visible)
        self._compare_lists(op, candidates, expected_candidates, blocks)
        # Later indexers count on the newest block.
        last = candidates.gather(1, blocks.clamp(max=candidates.shape[1]).long() - 1)
        self._note(Comparison(op, len(found), _share(last != blocks - 1), 0.0))
        return found, candidates

    def indexer_topk_among(
        self,
        queries: Tensor,
        weights: Tensor,
        cos_sin: Tensor,
        keys: PagedKV,
        step: Step,
        candidates: Tensor,
    ) -> Tensor:
        operands = (weights, cos_sin, keys, step, candidates)
        expected = self._reference.indexer_topk_among(queries.float(), *operands)
        found = self._kernels.indexer_topk_among(queries, *operands)
        return self._compare_lists("indexer_topk_among", found, expected, _visible(keys, step))

    def engram_rows(self, tokens: Recent, ngram_hash: NgramHash, step: Step) -> Tensor:
        found = self._kernels.engram_rows(tokens, ngram_hash, step)
        differs = found != self._reference.engram_rows(tokens, ngram_hash, step)
        self._note(Comparison("engram_rows", len(found), _share(differs), 0.0))
        return found

    def engram_gate(self, hidden: Tensor, kv: Tensor, gain: Tensor) -> Tensor:
        expected = self._reference.engram_gate(hidden, kv, gain)
        found = self._kernels.engram_gate(hidden, kv, gain)
        return self._compare("engram_gate", found, expected, F32_ERROR)

    def _encode(self, op: str, codec: Codec, x: Tensor, gain: Tensor, cos_sin: Tensor) -> Tensor:
        encoded: list[Tensor] = [
            getattr(ops, op)(x, gain, cos_sin) for ops in (self._kernels, self._reference)
        ]
        found, expected = (
            codec.decode(*each.tensor_split([len(gain) // 2], 1)) for each in encoded
        )
        self._compare_rounded(op, len(x), found, expected, x.numel())
        return encoded[0]

    def _compress(
        self,
        op: str,
        codec: Codec,
        values: Recent,
        gates: Recent,
        compressor: Compressor,
        cos_sin: Tensor,
        paged: PagedKV,
        step: Step,
    ) -> None:
        copy = _copy_of(paged)
        getattr(self._reference, op)(values, gates, compressor, cos_sin, copy, step)
        getattr(self._kernels, op)(values, gates, compressor, cos_sin, paged, step)
        differs = _differing(paged, copy)
        if not differs.any():
            self._note(Comparison(op, len(step.tokens), 0.0, ROUNDED_SHARE))
            return
        found, expected = (
            codec.decode(each.values[differs], each.exponents[differs]) for each in (paged, copy)
        )
        written = len(step.tokens) // paged.ratio * len(compressor.gain)
        self._compare_rounded(op, len(step.tokens), found, expected, written)

    def _compare_lists(self, op: str, found: Tensor, expected: Tensor, visible: Tensor) -> Tensor:
        """Compare each token's choice among the first `visible` indices, given as [T, 1]."""
        listed = torch.arange(found.shape[1], device=found.device) < visible
        ours = torch.where(listed, found, visible)
        # Kernels trust the list, so one index out of range or out of order is too many.
        valid = (ours >= 0) & (ours < visible) & (ours.diff(append=visible) > 0)
        marks = listed.new_zeros(len(found), int(visible.max()) + 1)
        marks.scatter_(1, torch.where(valid, ours, visible).long(), True)
        missed = (listed & ~marks.gather(1, expected.long())).sum(1).max().item()
        error = missed / found.shape[1] if torch.equal(valid, listed) else math.inf
        self._note(Comparison(op, len(found), error, TOP_K_SHARE))
        return found

    def _compare_rounded(
        self, op: str, num_tokens: int, found: Tensor, expected: Tensor, written: int
    ) -> None:
        share = _share(found != expected, max(written, MIN_ROUNDED_VALUES))
        self._note(Comparison(op, num_tokens, share, ROUNDED_SHARE))
        self._note(Comparison(op, num_tokens, _error(found, expected), ROUNDED_ERROR))

    def _compare(self, op: str, found: Tensor, expected: Tensor, limit: float) -> Tensor:
        self._note(Comparison(op, len(found), _error(found, expected), limit))
        return found

    def _note(self, comparison: Comparison) -> None:
        if comparison.error > comparison.limit:
            raise MismatchError(comparison)
        worst = self.worst.get(comparison.op)
        if worst is None or comparison.error * worst.limit > worst.error * comparison.limit:
            self.worst[comparison.op] = comparison


def _widened(residual: Residual) -> Residual:
    """A residual in f32, which a kernel that works in place leaves as it is."""
    outputs = tuple(output.float() for output in residual.outputs)
    return replace(residual, hidden=residual.hidden.clone(), outputs=outputs)


def _visible(keys: PagedKV, step: Step) -> Tensor:
    """The number of entries that each token sees, as [T, 1]."""
    return (step.places[:, :1] + 1) // keys.ratio


def _copy_of(paged: PagedKV) -> PagedKV:
    return PagedKV(paged.values.clone(), paged.exponents.clone(), paged.ratio)


def _differing(found: PagedKV, expected: PagedKV) -> Tensor:
    """Marks the entries in which two pools differ."""
    return (found.values != expected.values).any(2) | (found.exponents != expected.exponents).any(2)


def _error(found: Tensor, expected: Tensor) -> float:
    """The worst row's relative error, which is infinite if anything is not finite."""
    expected = expected.flatten(1).float()
    errors = (found.flatten(1) - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)
    return float(errors.nan_to_num(math.inf, math.inf).max())


def _share(differs: Tensor, at_least: int = 0) -> float:
    """The share of values that differ, as if there were `at_least` so many."""
    return int(differs.sum()) / max(differs.numel(), at_least)
