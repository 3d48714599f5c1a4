"""`Ops` in plain torch, on any device.

These ops read values on the host, so a CUDA graph cannot capture them.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from finback.core.config import Config
from finback.core.progress import Progress
from finback.ops.interface import A, B, Rehearsal
from finback.ops.operands import (
    Compressor,
    Experts,
    Held,
    HyperConnection,
    Matrix,
    PagedKV,
    Recent,
    Residual,
    Router,
    Routing,
    SamplingBatch,
    Step,
)
from finback.ops.reference import attention, experts, kv_cache, mhc, sampling
from finback.ops.reference.blocks import Decoder
from finback.ops.reference.rounding import Codec, Fp4Keys, Fp8Rows, Unrounded, rounded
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
        self._kv_codec: Codec = Fp8Rows(config.rope_dim) if roundings else Unrounded()
        self._key_codec: Codec = Fp4Keys() if roundings else Unrounded()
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
        return rounded(entries, self._kv_codec).to(self._window_dtype)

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
        top_k = self._config.index_top_k
        chosen = step.tokens.new_zeros(len(queries), top_k)
        for run, scores in attention.index_scores(
            self._config, queries, weights, cos_sin, keys, step, self._key_codec
        ):
            best = scores.argsort(dim=1, descending=True, stable=True)[:, :top_k]
            chosen[run.rows, : best.shape[1]] = best.sort(dim=1).values.int()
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
