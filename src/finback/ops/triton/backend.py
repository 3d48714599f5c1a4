"""The Triton backend: `Ops` for NVIDIA and AMD GPUs."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from finback.core.config import V4, Config
from finback.core.errors import ModelFileError
from finback.core.progress import Progress
from finback.ops.interface import CAPTURE_PRIORITY, A, B, Rehearsal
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
from finback.ops.reference.blocks import Decoder
from finback.ops.triton import (
    attention,
    engram,
    experts,
    host_rows,
    indexer,
    kv_cache,
    kv_entries,
    mhc,
    mhc_mixing,
    partial_sums,
    routing,
    sampling,
    shared_entries,
    tiles,
)
from finback.ops.triton.indexer_inputs import IndexerInputs
from finback.ops.triton.launcher import Launcher, Target
from finback.ops.triton.matrices import Matrices
from finback.ops.triton.vectors import hadamard_signs


class TritonOps:
    """Implements `V41Ops` by dispatching each op to its kernels. Its input dtype is f16."""

    def __init__(
        self,
        config: Config,
        device: torch.device,
        target: Target | None = None,
        *,
        launch: Launcher | None = None,
    ) -> None:
        """Ops that run in one step must share a `launch`, so that they compile together."""
        _check_shapes(config)
        self._config = config
        self.launch = launch or Launcher(target or Target.of(device), device)
        self._matrices = Matrices(self.launch)
        self._routed = experts.RoutedMoe(self.launch, self._matrices)
        self._decoder = Decoder(device)
        transforms = config.architecture == V4
        self._key_signs = hadamard_signs(config.index_dim, device) if transforms else None
        # Those that no `fork_join` is using: one for each level to which they nest.
        self._side_cuda_streams = [
            torch.cuda.Stream(device, priority=CAPTURE_PRIORITY)
            for _ in range(2 if device.type == "cuda" else 0)
        ]

    def sibling(self, config: Config) -> "TritonOps":
        return TritonOps(config, self.launch.device, launch=self.launch)

    def warm_up(self, rehearse: Rehearsal, chunk: int, progress: Progress) -> None:
        if self.launch.device.type == "cpu":  # Triton's interpreter compiles nothing
            return
        sizes = self.warm_up_sizes(chunk)
        with self.compiling(progress):
            rehearse(sizes)
        rehearse(sizes)  # loads each kernel, which a capture must not do

    def compiling(self, progress: Progress) -> AbstractContextManager[None]:
        """Makes the ops inside compile their kernels in parallel and run none; results are junk."""
        return self.launch.compiling(progress)

    def warm_up_sizes(self, chunk: int) -> list[int]:
        """Returns token counts up to `chunk` that together use every kernel that a step can."""
        thresholds = {
            *Matrices.token_thresholds(self._config),
            *experts.token_thresholds(self._config),
            *attention.TOKEN_THRESHOLDS,
            *indexer.TOKEN_THRESHOLDS,
            *mhc.TOKEN_THRESHOLDS,
            *mhc_mixing.TOKEN_THRESHOLDS,
        }
        return [*sorted(count for count in thresholds if 0 < count < chunk), chunk]

    def pack(self, matrix: Matrix) -> Matrix:
        return self._matrices.pack(matrix)

    def embed(self, table: Matrix, tokens: Tensor) -> Tensor:
        if table.data.device.type == tokens.device.type:
            return self._decoder.lookup(table, tokens)
        rows = host_rows.gather_rows(self.launch, table.data.view(table.shape[1], -1), tokens)
        return self._decoder.decode(table.format, rows)

    def hc_pre(self, residual: Residual, hc: HyperConnection) -> tuple[Tensor, Residual]:
        return mhc.hc_pre(self.launch, self._config, residual, hc)

    def hc_mixing(self, residual: Residual, hc: HyperConnection) -> Residual:
        return mhc_mixing.hc_mixing(self.launch, self._config, residual, hc)

    def hc_post(self, residual: Residual) -> Tensor:
        return mhc.hc_post(self.launch, self._config, residual)

    def linear(self, x: Tensor, matrix: Matrix, *, as_input: bool = False) -> Tensor:
        return self._matrices.linear(x, matrix, torch.float16 if as_input else torch.float32)

    def rms_norm(self, x: Tensor, gain: Tensor) -> Tensor:
        return kv_entries.rms_norm(self.launch, self._config, x, gain, None)

    def window_kv(self, kv: Tensor, gain: Tensor, cos_sin: Tensor) -> Tensor:
        return kv_entries.rms_norm(self.launch, self._config, kv, gain, cos_sin)

    def compress_kv(
        self,
        values: Recent,
        gates: Recent,
        compressor: Compressor,
        cos_sin: Tensor,
        compressed: PagedKV,
        step: Step,
    ) -> None:
        kv_entries.compress(
            self.launch, self._config, values, gates, compressor, cos_sin, compressed, step, None
        )

    def compress_keys(
        self,
        values: Recent,
        gates: Recent,
        compressor: Compressor,
        cos_sin: Tensor,
        keys: PagedKV,
        step: Step,
    ) -> None:
        kv_entries.compress(
            self.launch,
            self._config,
            values,
            gates,
            compressor,
            cos_sin,
            keys,
            step,
            self._key_signs,
        )

    def indexer_topk(
        self, queries: Tensor, weights: Tensor, cos_sin: Tensor, keys: PagedKV, step: Step
    ) -> Tensor:
        inputs = IndexerInputs(queries, weights, cos_sin, self._key_signs)
        return indexer.indexer_topk(self.launch, self._config, inputs, keys, step)

    def attend(
        self,
        queries: Tensor,
        sinks: Tensor,
        cos_sin: Tensor,
        window: Recent,
        compressed: PagedKV | None,
        topk_indices: Tensor | None,
        step: Step,
        *,
        causal: bool = True,
    ) -> Tensor:
        return attention.attend(
            self.launch,
            self._config,
            queries,
            sinks,
            cos_sin,
            window,
            compressed,
            topk_indices,
            step,
            causal,
        )

    def store_window(self, recents: Sequence[Recent], step: Step) -> None:
        kv_cache.store_window(self.launch, recents, step)

    def route(self, logits: Tensor, router: Router, tokens: Tensor) -> Routing:
        return routing.route(self.launch, self._config, logits, router, tokens)

    def moe(self, x: Tensor, weights: Experts, routing: Routing | None) -> Tensor:
        if routing is None:
            return self._matrices.moe(x, weights, None)
        return self._routed.moe(x, weights, routing)

    def sum_parts(self, parts: Tensor, held: Held | None = None) -> Tensor:
        return partial_sums.sum_parts(self.launch, parts, held)

    def most_int8_jobs(self, weights: Experts, num_tokens: int) -> int:
        """Returns the most jobs with which a routed expert of such a step has the CPU's bits."""
        return self._routed.most_int8_jobs(weights, num_tokens, self._config.experts_used)

    def sample(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        return sampling.sample(self.launch, logits, batch)

    def fork_join(self, first: Callable[[], A], second: Callable[[], B]) -> tuple[A, B]:
        """Runs `second` on a side CUDA stream while a CUDA graph is captured, else after `first`.

        A step too large for a CUDA graph fills the GPU anyway. Neither branch can be given memory
        that the other still uses: torch reuses a block only on the CUDA stream that allocated it,
        and each CUDA stream waits for the other at both ends.
        """
        if not (self._side_cuda_streams and torch.cuda.is_current_stream_capturing()):
            return first(), second()
        side = self._side_cuda_streams.pop()
        main = torch.cuda.current_stream(side.device)
        side.wait_stream(main)
        try:
            first_result = first()
            with torch.cuda.stream(side):
                return first_result, second()
        finally:
            self._side_cuda_streams.append(side)
            main.wait_stream(side)  # after an error too, or the capture could not end

    # The rest are V4.1's.

    def pool(self, values: Recent, gates: Recent, ratio: int, step: Step) -> Tensor:
        return shared_entries.pool(self.launch, values, gates, ratio, step)

    def encode_kv(self, x: Tensor, gain: Tensor, cos_sin: Tensor) -> Tensor:
        return shared_entries.encode(self.launch, self._config, x, gain, cos_sin, keys=False)

    def encode_keys(self, x: Tensor, gain: Tensor, cos_sin: Tensor) -> Tensor:
        return shared_entries.encode(self.launch, self._config, x, gain, cos_sin, keys=True)

    def store_entries(self, entries: Tensor, paged: PagedKV, step: Step) -> None:
        shared_entries.store_entries(self.launch, entries, paged, step)

    def indexer_candidates(
        self, queries: Tensor, weights: Tensor, cos_sin: Tensor, keys: PagedKV, step: Step
    ) -> tuple[Tensor, Tensor]:
        assert self._config.sharing is not None
        inputs, blocks = (
            IndexerInputs(queries, weights, cos_sin, None),
            self._config.sharing.candidate_blocks,
        )
        picked = self.launch.empty(len(queries), blocks, dtype=torch.int32)
        return indexer.indexer_topk(self.launch, self._config, inputs, keys, step, picked), picked

    def indexer_topk_among(
        self,
        queries: Tensor,
        weights: Tensor,
        cos_sin: Tensor,
        keys: PagedKV,
        step: Step,
        candidates: Tensor,
    ) -> Tensor:
        inputs = IndexerInputs(queries, weights, cos_sin, None, candidates)
        return indexer.indexer_topk(self.launch, self._config, inputs, keys, step)

    def engram_rows(self, tokens: Recent, ngram_hash: NgramHash, step: Step) -> Tensor:
        return engram.engram_rows(self.launch, tokens, ngram_hash, step)

    def engram_gate(self, hidden: Tensor, kv: Tensor, gain: Tensor) -> Tensor:
        return engram.engram_gate(self.launch, self._config, hidden, kv, gain)

    def as_input(self, x: Tensor) -> Tensor:
        return self.launch.empty(*x.shape, dtype=torch.float16).copy_(x)


def _check_shapes(config: Config) -> None:
    """Raises `ModelFileError` if the model has sizes that the kernels are not written for."""
    inputs = (
        config.hidden_size,
        config.q_rank,
        config.heads * config.head_dim // config.out_groups,
        config.out_groups * config.out_rank,
        config.expert_size,
    )
    needs = {
        f"{mhc.HC_MULT} mHC copies of the hidden state": config.hc_mult == mhc.HC_MULT,
        f"matrices whose inputs are a multiple of {tiles.TILE_COLUMNS}": all(
            size % tiles.TILE_COLUMNS == 0 for size in inputs
        ),
        "heads of 128, 256 or 512 values": config.head_dim in (128, 256, 512),
        "64 rotated values": config.rope_dim == 64,
        "indexer heads of 128 values": config.index_dim == 128,
    }
    unmet = [need for need, met in needs.items() if not met]
    if unmet:
        raise ModelFileError(
            f"The GPU kernels need {' and '.join(unmet)}, which this model does not have. "
            "It can still run, slowly, with --backend reference."
        )
