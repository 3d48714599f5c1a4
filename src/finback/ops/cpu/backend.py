"""`Ops` on the CPU: allocates each op's outputs and launches its kernels.

Inputs are f32. A GEMM or GEMV with integer weights rounds its own input to 8 bits.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from finback.core.config import V41, Config
from finback.core.errors import ModelFileError
from finback.core.progress import Progress
from finback.ops.cpu import attention, choices, indexer, kv_entries, mhc
from finback.ops.cpu.footprint import INDEXED_TOKENS
from finback.ops.cpu.launcher import Kernel, Launcher
from finback.ops.cpu.matrices import Matrices, empty
from finback.ops.cpu.team import disband_team
from finback.ops.interface import A, B, Rehearsal
from finback.ops.kv_format import FP8_BLOCK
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
from finback.ops.reference.blocks import Decoder
from finback.ops.reference.experts import sum_parts
from finback.weights.formats import F16, F32

MAX_HEAD_DIM = 1024  # attention keeps its tiles on the stack


class CpuOps:
    """The `cpu` backend's ops for one model. `ops.interface` gives each method's contract.

    Ops that run in one step must share a `launcher`, so that they compile together.
    """

    def __init__(self, config: Config, launcher: Launcher | None = None) -> None:
        if config.head_dim % FP8_BLOCK or config.head_dim > MAX_HEAD_DIM:
            raise ModelFileError(
                f"The CPU's kernels need heads of a multiple of {FP8_BLOCK} values, up to "
                f"{MAX_HEAD_DIM}, and this model's have {config.head_dim}."
            )
        self._config = config
        self.launcher = launcher or Launcher()
        self._target, kernel = self.launcher.compiler.target, self.launcher.kernel
        self._decoder = Decoder(torch.device("cpu"))
        self._matrices = Matrices(self.launcher)
        self._hc_post = kernel(mhc.hc_post, config=config)
        self._hc_pre = {
            dtype: kernel(mhc.hc_pre, config=config, format=format)
            for dtype, format in ((torch.float16, F16), (torch.float32, F32))
        }
        self._rms_norm = kernel(kv_entries.rms_norm, eps=config.norm_eps)
        self._window_kv = kernel(kv_entries.window_kv, config=config)
        self._store_window = {
            torch.float16: kernel(kv_entries.store_window_f16),
            torch.float32: kernel(kv_entries.store_window_f32),
        }
        self._prepare_queries = kernel(indexer.prepare_queries, config=config)
        self._score_keys = kernel(indexer.score_keys, config=config)
        self._select_topk = kernel(indexer.select_topk, top_k=config.index_top_k)
        self._attend = kernel(attention.attend, config=config)
        self._route = {
            count: kernel(choices.route, config=config, count=count)
            for count in config.expert_counts()
        }
        kernel(choices.sample, vocab=config.vocab)  # declared here so that `warm_up` compiles it
        self._declare_own_kernels(config)

    def sibling(self, config: Config) -> "CpuOps":
        return type(self)(config, self.launcher)

    def warm_up(self, rehearse: Rehearsal, chunk: int, progress: Progress) -> None:
        """Compiles every kernel. All were declared while loading, so no rehearsal is needed."""
        self.launcher.compile(progress)
        disband_team()  # another thread runs the steps

    def pack(self, matrix: Matrix) -> Matrix:
        """Declares the matrix's kernels, and leaves its bytes in the file's order."""
        self._matrices.kernels(matrix)
        return matrix

    def embed(self, table: Matrix, tokens: Tensor) -> Tensor:
        return self._decoder.lookup(table, tokens)

    def hc_pre(self, residual: Residual, hc: HyperConnection) -> tuple[Tensor, Residual]:
        hidden = self.hc_post(residual).contiguous()
        (num_tokens, hc_mult, width), mixes = hidden.shape, hc.fn.shape[0]
        x = empty(num_tokens, width)
        mixing = empty(num_tokens, 1 + hc_mult, hc_mult) if mixes > hc_mult else None
        assert (residual.pre is not None) == (self._config.architecture == V41)
        pre = None if residual.pre is None else empty(num_tokens, hc_mult)
        weights = (hc.fn.view(torch.uint8), mixes, hc.base, hc.scale, hc.gain)
        operands = (hidden, *weights, x, mixing, residual.pre, pre)
        self._hc_pre[hc.fn.dtype](num_tokens, mixes * hc_mult * width, *operands)
        return x, Residual(hidden, mixing, pre=pre)

    def hc_mixing(self, residual: Residual, hc: HyperConnection) -> Residual:
        return residual  # `hc_pre` has done it

    def hc_post(self, residual: Residual) -> Tensor:
        if residual.mixing is None:
            return residual.hidden
        hidden, mixing = residual.hidden.contiguous(), residual.mixing.contiguous()
        first, *rest = (output.contiguous() for output in residual.outputs)
        second = (rest[0], rest[0].shape[1]) if rest else (None, 0)
        num_tokens, hc_mult, width = hidden.shape
        self._hc_post(
            num_tokens, 8 * hc_mult * width, hidden, mixing, first, first.shape[1], *second
        )
        return hidden

    def linear(self, x: Tensor, matrix: Matrix, *, as_input: bool = False) -> Tensor:
        return self._matrices.linear(x, matrix)

    def rms_norm(self, x: Tensor, gain: Tensor) -> Tensor:
        num_tokens, width = x.shape
        out = empty(num_tokens, width)
        self._rms_norm(num_tokens, 4 * width, x, gain, out, width)
        return out

    def window_kv(self, kv: Tensor, gain: Tensor, cos_sin: Tensor) -> Tensor:
        num_tokens, width = kv.shape
        out = empty(num_tokens, width, dtype=torch.float16)
        self._window_kv(num_tokens, 50 * width, kv, gain, cos_sin, out)
        return out

    def compress_kv(
        self,
        values: Recent,
        gates: Recent,
        compressor: Compressor,
        cos_sin: Tensor,
        compressed: PagedKV,
        step: Step,
    ) -> None:
        _compress(self._compress_kv, values, gates, compressor, cos_sin, compressed, step)

    def compress_keys(
        self,
        values: Recent,
        gates: Recent,
        compressor: Compressor,
        cos_sin: Tensor,
        keys: PagedKV,
        step: Step,
    ) -> None:
        _compress(self._compress_keys, values, gates, compressor, cos_sin, keys, step)

    def indexer_topk(
        self, queries: Tensor, weights: Tensor, cos_sin: Tensor, keys: PagedKV, step: Step
    ) -> Tensor:
        return self._choose(queries, weights, cos_sin, keys, step)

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
        config, (num_tokens, width) = self._config, queries.shape
        blocks = math.ceil(config.heads / attention.head_block(config.heads, self._target))
        out = empty(num_tokens, width)
        listed = 0 if chosen is None else chosen.shape[1]
        operands = (queries, sinks, cos_sin, window, compressed, chosen, listed, causal, step, out)
        self._attend(num_tokens * blocks, 2 * width // blocks * config.window, *operands)
        return out

    def store_window(self, recents: Sequence[Recent], step: Step) -> None:
        for recent in recents:
            num_tokens, width = recent.fresh.shape
            self._store_window[recent.ring.dtype](num_tokens, width, recent, step)

    def route(self, logits: Tensor, router: Router, tokens: Tensor) -> Routing:
        (num_tokens, experts), used = logits.shape, self._config.experts_used
        routing = Routing(empty(num_tokens, used, dtype=torch.int32), empty(num_tokens, used))
        ways = (router.table is not None, router.bias, router.table, tokens)
        kernel = self._route[experts]
        kernel(num_tokens, 50 * experts, logits, *ways, routing.experts, routing.weights)
        return routing

    def moe(self, x: Tensor, weights: Experts, routing: Routing | None) -> Tensor:
        return self._matrices.moe(x, weights, routing)

    def sum_parts(self, parts: Tensor, held: Held | None = None) -> Tensor:
        return sum_parts(parts, held)  # too little work for a kernel to pay

    def sample(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        rows, vocab = logits.shape
        tokens, scratch = empty(rows, dtype=torch.int32), empty(rows, 2, vocab)
        kernel = self.launcher.kernel(choices.sample, vocab=vocab)
        kernel(rows, 50 * vocab, logits, batch.integers, batch.floats, scratch, tokens)
        return tokens

    def fork_join(self, first: Callable[[], A], second: Callable[[], B]) -> tuple[A, B]:
        return first(), second()

    def _declare_own_kernels(self, config: Config) -> None:
        """Declares the kernels that the other architecture never launches."""
        self._compress_kv = self.launcher.kernel(kv_entries.compress, config=config, keys=False)
        self._compress_keys = self.launcher.kernel(kv_entries.compress, config=config, keys=True)

    def _choose(
        self,
        queries: Tensor,
        weights: Tensor,
        cos_sin: Tensor,
        keys: PagedKV,
        step: Step,
        *,
        candidates: Tensor | None = None,
        then: Callable[..., None] | None = None,
    ) -> Tensor:
        """Runs the indexer, some tokens at a time. `then` is a further launch on their scores."""
        config, (total, width) = self._config, queries.shape
        chosen = empty(total, config.index_top_k, dtype=torch.int32)
        max_keys, listed = (
            step.reach // keys.ratio,
            0 if candidates is None else candidates.shape[1],
        )
        most = min(max_keys, listed * indexer.BLOCK or max_keys)  # scores of one token
        key_tiles = math.ceil(most / indexer.KEY_TILE) if max_keys > config.index_top_k else 0
        held = min(total, INDEXED_TOKENS)
        prepared = empty(held, indexer.prepared_values(config, self._target))
        ordinals = empty(held, key_tiles * indexer.KEY_TILE, dtype=torch.int32)
        scoring, among = (keys, step, ordinals, key_tiles), (candidates, listed)
        for first in range(0, total, held):
            num_tokens = min(held, total - first)
            if key_tiles:
                operands = (first, queries, weights, cos_sin, keys, step, prepared)
                self._prepare_queries(num_tokens, 50 * width, *operands)
                work = width * min(most, indexer.KEY_TILE)
                self._score_keys(num_tokens * key_tiles, work, first, prepared, *scoring, *among)
            self._select_topk(num_tokens, 50 * most, first, *scoring, *among, chosen)
            if then:
                then(num_tokens, 10 * most, first, *scoring)
        return chosen


def _compress(
    kernel: Kernel,
    values: Recent,
    gates: Recent,
    compressor: Compressor,
    cos_sin: Tensor,
    paged: PagedKV,
    step: Step,
) -> None:
    num_tokens, width = values.fresh.shape
    groups = 2 if compressor.overlaps else 1
    weights = (compressor.ape, groups, compressor.gain)
    kernel(num_tokens, 50 * width, values, gates, *weights, cos_sin, paged, step)
