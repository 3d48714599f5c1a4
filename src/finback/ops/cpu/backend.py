"""`Ops` on the CPU. Inputs are f32; a product with integer weights rounds its own to 8 bits."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from finback.core.config import Config
from finback.core.errors import ModelFileError
from finback.core.progress import Progress
from finback.ops.cpu import attention, choices, indexer, kv_entries, mhc
from finback.ops.cpu.footprint import INDEXED_TOKENS
from finback.ops.cpu.launcher import Kernel, Launcher
from finback.ops.cpu.matrices import Matrices, empty
from finback.ops.cpu.target import Target
from finback.ops.cpu.team import disband_team
from finback.ops.interface import A, B, Rehearsal
from finback.ops.kv_format import FP8_BLOCK
from finback.ops.operands import (
    Compressor,
    Experts,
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
from finback.weights.formats import F16, F32

WIDEST_HEAD = 1024  # attention keeps its tiles on the stack


class CpuOps:
    def __init__(
        self, config: Config, target: Target | None = None, *, launcher: Launcher | None = None
    ) -> None:
        """Ops that run in one step must share a `launcher`, so that they compile together."""
        if config.head_dim % FP8_BLOCK or config.head_dim > WIDEST_HEAD:
            raise ModelFileError(
                f"The CPU's kernels need heads of a multiple of {FP8_BLOCK} values, up to "
                f"{WIDEST_HEAD}, and this model's have {config.head_dim}."
            )
        self._config = config
        self.launcher = launcher or Launcher(target)
        self._target, kernel = self.launcher.compiler.target, self.launcher.kernel
        self._decoder = Decoder(torch.device("cpu"))
        self._matrices = Matrices(self.launcher)
        self._settle = kernel(mhc.hc_post, config=config)
        self._read_streams = {
            dtype: kernel(mhc.hc_pre, config=config, format=format)
            for dtype, format in ((torch.float16, F16), (torch.float32, F32))
        }
        self._normalize = kernel(kv_entries.rms_norm, eps=config.norm_eps)
        self._window_rows = kernel(kv_entries.window_kv, config=config)
        self._compress_rows = kernel(kv_entries.compress, config=config, keys=False)
        self._compress_keys = kernel(kv_entries.compress, config=config, keys=True)
        self._remember = {
            torch.float16: kernel(kv_entries.remember_halves),
            torch.float32: kernel(kv_entries.remember_floats),
        }
        self._prepare_queries = kernel(indexer.prepare_queries, config=config)
        self._score_keys = kernel(indexer.score_keys, config=config)
        self._keep_best = kernel(indexer.keep_best, top_k=config.index_top_k)
        self._attend = kernel(attention.attend, config=config)
        self._route = kernel(choices.route, config=config)
        kernel(choices.sample, vocab=config.vocab)

    def sibling(self, config: Config) -> "CpuOps":
        return CpuOps(config, launcher=self.launcher)

    def warm_up(self, rehearse: Rehearsal, chunk: int, progress: Progress) -> None:
        """Each kernel was declared when its weights were packed, so no rehearsal is needed."""
        self.launcher.compile(progress)
        disband_team()  # another thread runs the steps

    def pack(self, matrix: Matrix) -> Matrix:
        self._matrices.kernels(matrix)
        return matrix

    def embed(self, table: Matrix, tokens: Tensor) -> Tensor:
        return self._decoder.lookup(table, tokens)

    def hc_pre(self, residual: Residual, hc: HyperConnection) -> tuple[Tensor, Residual]:
        settled = self.hc_post(residual).contiguous()
        (count, each, width), mixes = settled.shape, hc.fn.shape[0]
        x, mixing = empty(count, width), empty(count, 1 + each, each) if mixes > each else None
        weights = (hc.fn.view(torch.uint8), mixes, hc.base, hc.scale, hc.gain)
        self._read_streams[hc.fn.dtype](count, mixes * each * width, settled, *weights, x, mixing)
        return x, Residual(settled, mixing)

    def hc_post(self, residual: Residual) -> Tensor:
        if residual.mixing is None:
            return residual.hidden
        settled, mixing = residual.hidden.contiguous(), residual.mixing.contiguous()
        first, *rest = (output.contiguous() for output in residual.outputs)
        second = (rest[0], rest[0].shape[1]) if rest else (None, 0)
        count, each, width = settled.shape
        self._settle(count, 8 * each * width, settled, mixing, first, first.shape[1], *second)
        return settled

    def linear(self, x: Tensor, matrix: Matrix, *, as_input: bool = False) -> Tensor:
        return self._matrices.linear(x, matrix)

    def rms_norm(self, x: Tensor, gain: Tensor) -> Tensor:
        count, width = x.shape
        out = empty(count, width)
        self._normalize(count, 4 * width, x, gain, out, width)
        return out

    def window_kv(self, kv: Tensor, gain: Tensor, cos_sin: Tensor) -> Tensor:
        count, width = kv.shape
        out = empty(count, width, dtype=torch.float16)
        self._window_rows(count, 50 * width, kv, gain, cos_sin, out)
        return out

    def compress_kv(
        self,
        values: Recent,
        gates: Recent,
        compressor: Compressor,
        cos_sin: Tensor,
        rows: PagedKV,
        step: Step,
    ) -> None:
        _compress(self._compress_rows, values, gates, compressor, cos_sin, rows, step)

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
        config, (total, width) = self._config, queries.shape
        chosen = empty(total, config.index_top_k, dtype=torch.int32)
        most = step.reach // keys.ratio
        segments = -(-most // indexer.SEGMENT) if most > config.index_top_k else 0
        held = min(total, INDEXED_TOKENS)
        prepared = empty(held, indexer.prepared_values(config, self._target))
        ranks = empty(held, segments * indexer.SEGMENT, dtype=torch.int32)
        for first in range(0, total, held):
            count, scoring = min(held, total - first), (keys, step, ranks, segments)
            if segments:
                operands = (first, queries, weights, cos_sin, keys, step, prepared)
                self._prepare_queries(count, 50 * width, *operands)
                work = width * min(most, indexer.SEGMENT)
                self._score_keys(count * segments, work, first, prepared, *scoring)
            self._keep_best(count, 50 * most, first, *scoring, chosen)
        return chosen

    def attend(
        self,
        queries: Tensor,
        sinks: Tensor,
        cos_sin: Tensor,
        window: Recent,
        rows: PagedKV | None,
        chosen: Tensor | None,
        step: Step,
        *,
        causal: bool = True,
    ) -> Tensor:
        config, (count, width) = self._config, queries.shape
        blocks = -(-config.heads // attention.head_block(config.heads, self._target))
        out, listed = empty(count, width), 0 if chosen is None else chosen.shape[1]
        operands = (queries, sinks, cos_sin, window, rows, chosen, listed, causal, step, out)
        self._attend(count * blocks, 2 * width // blocks * config.window, *operands)
        return out

    def store_window(self, recents: Sequence[Recent], step: Step) -> None:
        for recent in recents:
            self._remember[recent.ring.dtype](*recent.fresh.shape, recent, step)

    def route(self, logits: Tensor, router: Router, tokens: Tensor) -> Routing:
        (count, experts), used = logits.shape, self._config.experts_used
        routing = Routing(empty(count, used, dtype=torch.int32), empty(count, used))
        ways = (router.table is not None, router.bias, router.table, tokens)
        self._route(count, 50 * experts, logits, *ways, routing.experts, routing.weights)
        return routing

    def moe(self, x: Tensor, weights: Experts, routing: Routing | None) -> Tensor:
        return self._matrices.moe(x, weights, routing)

    def sample(self, logits: Tensor, draws: SamplingBatch) -> Tensor:
        count, vocab = logits.shape
        tokens, scratch = empty(count, dtype=torch.int32), empty(count, 2, vocab)
        kernel = self.launcher.kernel(choices.sample, vocab=vocab)
        kernel(count, 50 * vocab, logits, draws.integers, draws.floats, scratch, tokens)
        return tokens

    def fork_join(self, first: Callable[[], A], second: Callable[[], B]) -> tuple[A, B]:
        return first(), second()


def _compress(
    kernel: Kernel,
    values: Recent,
    gates: Recent,
    compressor: Compressor,
    cos_sin: Tensor,
    paged: PagedKV,
    step: Step,
) -> None:
    count, width = values.fresh.shape
    weights = (compressor.ape, 1 + compressor.overlaps, compressor.gain)
    kernel(count, 50 * width, values, gates, *weights, cos_sin, paged, step)
