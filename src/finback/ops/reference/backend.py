"""`Ops` in plain torch, on any device.

These ops read values on the host, so a CUDA graph cannot capture them.
"""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from finback.core.config import V41, Config
from finback.core.progress import Progress
from finback.ops.interface import A, B, Rehearsal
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
from finback.ops.reference import attention, engram, experts, kv_cache, mhc, sampling
from finback.ops.reference.blocks import Decoder
from finback.ops.reference.rounding import (
    Codec,
    Fp4Entries,
    Fp4Keys,
    Fp8Entries,
    Fp8Window,
    Unrounded,
    rounded,
)
from finback.ops.reference.vectors import hadamard, rms_norm, rope


class ReferenceOps:
    """The `reference` backend's ops. `ops.interface` gives each method's contract.

    Without `roundings`, the KV cache holds f32 in place of the model's FP8 and FP4.
    """

    def __init__(self, config: Config, device: torch.device, *, roundings: bool = True) -> None:
        self._config = config
        self._device = device
        self._roundings = roundings
        self._decoder = Decoder(device)
        self._window_codec, self._kv_codec, self._key_codec = _codecs(config, roundings)
        self._window_dtype = torch.float16 if roundings else torch.float32

    def sibling(self, config: Config) -> "ReferenceOps":
        return ReferenceOps(config, self._device, roundings=self._roundings)

    def warm_up(self, rehearse: Rehearsal, chunk: int, progress: Progress) -> None:
        """Plain torch has nothing to compile."""

    def pack(self, matrix: Matrix) -> Matrix:
        return matrix

    def embed(self, table: Matrix, tokens: Tensor) -> Tensor:
        return self._decoder.lookup(table, tokens)

    def hc_pre(self, residual: Residual, hc: HyperConnection) -> tuple[Tensor, Residual]:
        return mhc.hc_pre(self._config, residual, hc)

    def hc_mixing(self, residual: Residual, hc: HyperConnection) -> Residual:
        return residual  # `hc_pre` has done it

    def hc_post(self, residual: Residual) -> Tensor:
        return mhc.hc_post(residual)

    def linear(self, x: Tensor, matrix: Matrix, *, as_input: bool = False) -> Tensor:
        groups = enumerate(x.chunk(matrix.shape[0], dim=1))
        return torch.cat([self._decoder.multiply(part, matrix, g) for g, part in groups], dim=1)

    def rms_norm(self, x: Tensor, gain: Tensor) -> Tensor:
        return gain * rms_norm(x, self._config.norm_eps)

    def window_kv(self, kv: Tensor, gain: Tensor, cos_sin: Tensor) -> Tensor:
        entries = rope(self.rms_norm(kv, gain), cos_sin)
        return rounded(entries, self._window_codec).to(self._window_dtype)

    def compress_kv(
        self,
        values: Recent,
        gates: Recent,
        compressor: Compressor,
        cos_sin: Tensor,
        compressed: PagedKV,
        step: Step,
    ) -> None:
        groups = attention.pool_groups(self._config, values, gates, compressor, cos_sin, step)
        for run, numbers, pooled in groups:
            run.write(compressed, numbers, pooled, self._kv_codec)

    def compress_keys(
        self,
        values: Recent,
        gates: Recent,
        compressor: Compressor,
        cos_sin: Tensor,
        keys: PagedKV,
        step: Step,
    ) -> None:
        groups = attention.pool_groups(self._config, values, gates, compressor, cos_sin, step)
        for run, numbers, pooled in groups:
            run.write(keys, numbers, hadamard(pooled), self._key_codec)

    def indexer_topk(
        self, queries: Tensor, weights: Tensor, cos_sin: Tensor, keys: PagedKV, step: Step
    ) -> Tensor:
        chosen = step.tokens.new_zeros(len(queries), self._config.index_top_k)
        for rows, scores, _ in self._index_scores(queries, weights, cos_sin, keys, step):
            attention.list_best(scores, chosen[rows])
        return chosen

    def attend(
        self,
        queries: Tensor,
        sinks: Tensor,
        cos_sin: Tensor,
        window: Recent,
        compressed: PagedKV | None,
        chosen: Tensor | None,
        step: Step,
        *,
        causal: bool = True,
    ) -> Tensor:
        return attention.attend(
            self._config,
            queries,
            sinks,
            cos_sin,
            window,
            compressed,
            chosen,
            step,
            self._kv_codec,
            causal,
        )

    def store_window(self, recents: Sequence[Recent], step: Step) -> None:
        kv_cache.store_window(recents, step)

    def route(self, logits: Tensor, router: Router, tokens: Tensor) -> Routing:
        return experts.route(self._config, logits, router, tokens)

    def moe(self, x: Tensor, weights: Experts, routing: Routing | None) -> Tensor:
        return experts.moe(self._decoder, x, weights, routing)

    def sum_parts(self, parts: Tensor, held: Held | None = None) -> Tensor:
        return experts.sum_parts(parts, held)

    def sample(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        return sampling.sample(logits, batch)

    def fork_join(self, first: Callable[[], A], second: Callable[[], B]) -> tuple[A, B]:
        return first(), second()

    # The rest are V4.1's.

    def pool(self, values: Recent, gates: Recent, ratio: int, step: Step) -> Tensor:
        return attention.pool(values, gates, ratio, step)

    def encode_kv(self, x: Tensor, gain: Tensor, cos_sin: Tensor) -> Tensor:
        return torch.cat(self._kv_codec.encode(rope(self.rms_norm(x, gain), cos_sin)), dim=1)

    def encode_keys(self, x: Tensor, gain: Tensor, cos_sin: Tensor) -> Tensor:
        return torch.cat(self._key_codec.encode(rope(self.rms_norm(x, gain), cos_sin)), dim=1)

    def store_entries(self, entries: Tensor, paged: PagedKV, step: Step) -> None:
        kv_cache.store_entries(entries, paged, step)

    def indexer_candidates(
        self, queries: Tensor, weights: Tensor, cos_sin: Tensor, keys: PagedKV, step: Step
    ) -> tuple[Tensor, Tensor]:
        assert self._config.sharing is not None
        chosen = step.tokens.new_zeros(len(queries), self._config.index_top_k)
        candidates = step.tokens.new_zeros(len(queries), self._config.sharing.candidate_blocks)
        for rows, scores, visible in self._index_scores(queries, weights, cos_sin, keys, step):
            attention.list_best(scores, chosen[rows])
            attention.list_best(attention.block_scores(scores, visible), candidates[rows])
        return chosen, candidates

    def indexer_topk_among(
        self,
        queries: Tensor,
        weights: Tensor,
        cos_sin: Tensor,
        keys: PagedKV,
        step: Step,
        candidates: Tensor,
    ) -> Tensor:
        chosen = step.tokens.new_zeros(len(queries), self._config.index_top_k)
        for rows, scores, visible in self._index_scores(queries, weights, cos_sin, keys, step):
            allowed = attention.among_candidates(scores, visible, candidates[rows])
            attention.list_best(allowed, chosen[rows])
        return chosen

    def engram_rows(self, tokens: Recent, ngram_hash: NgramHash, step: Step) -> Tensor:
        return engram.engram_rows(tokens, ngram_hash, step)

    def engram_gate(self, hidden: Tensor, kv: Tensor, gain: Tensor) -> Tensor:
        return engram.engram_gate(self._config, hidden, kv, gain)

    def as_input(self, x: Tensor) -> Tensor:
        return x

    def _index_scores(
        self, queries: Tensor, weights: Tensor, cos_sin: Tensor, keys: PagedKV, step: Step
    ) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Each run's rows of the step, its scores, and how many entries each of its tokens sees."""
        for run, scores in attention.index_scores(
            self._config, queries, weights, cos_sin, keys, step, self._key_codec
        ):
            yield run.rows, scores, (run.positions + 1) // keys.ratio


def _codecs(config: Config, roundings: bool) -> tuple[Codec, Codec, Codec]:
    """The codecs of the window KV, the compressed KV and the indexer's keys."""
    if not roundings:
        return Unrounded(), Unrounded(), Unrounded()
    if config.architecture == V41:
        return Fp8Window(), Fp4Entries(), Fp4Keys()
    return Fp8Entries(config.rope_dim), Fp8Entries(config.rope_dim), Fp4Keys()
