"""The operations that the forward pass calls, cut where kernels fuse.

`ops.reference` defines what each one computes. Shapes use T for the tokens of a step, D for the
hidden size and S for the mHC copies of the hidden state (`hc_mult`).

An *input* is a tensor in the dtype of the backend's GEMM activations: f16 in Triton, and otherwise
f32. Only normalised or clamped values, and projections of them, become inputs. The hidden states,
and whatever is added to them, stay f32.

`cos_sin` is f32 [T, rope_dim / 2, 2]: RoPE's cosine and sine for each rotated pair.
"""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

from torch import Tensor

from finback.core.config import Config
from finback.core.progress import Progress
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

# torch hands out CUDA streams round-robin from a small pool for each priority. With a priority of
# their own, those that capture CUDA graphs are never ones on which another model is running.
CAPTURE_PRIORITY = -1

A = TypeVar("A")
B = TypeVar("B")


class Ops(Protocol):
    """The operations that a backend implements, for one model on one device."""

    def pack(self, matrix: Matrix) -> Matrix:
        """Rearrange a matrix from the file's order into the backend's, at the same size."""

    def embed(self, table: Matrix, tokens: Tensor) -> Tensor:
        """Look up i32 [T] token ids in a table in the file's order -> f32 [T, D]."""

    def hc_pre(self, residual: Residual, hc: HyperConnection) -> tuple[Tensor, Residual]:
        """Start an mHC sub-layer: apply any pending outputs, mix the copies and RMS-normalise.

        Returns the sub-layer's input [T, D], and a residual for `hc_mixing`.
        """

    def hc_mixing(self, residual: Residual, hc: HyperConnection) -> Residual:
        """Give a residual from `hc_pre` its `mixing`, so that outputs can be added to it.

        This may run beside the sub-layer. A backend may as well do the work in `hc_pre`.
        """

    def hc_post(self, residual: Residual) -> Tensor:
        """Apply a residual's pending outputs -> the hidden states, f32 [T, S, D]."""

    def linear(self, x: Tensor, matrix: Matrix, *, as_input: bool = False) -> Tensor:
        """Multiply by a matrix, group by group: input [T, count * in] -> [T, count * out].

        The result is f32, or an input if `as_input`.
        """

    def rms_norm(self, x: Tensor, gain: Tensor) -> Tensor:
        """RMS-normalise f32 [T, n] and scale by f32 [n] -> input [T, n]."""

    def window_kv(self, kv: Tensor, gain: Tensor, cos_sin: Tensor) -> Tensor:
        """Make window KV entries from f32 [T, head_dim], by RMS norm, RoPE and rounding.

        The result has the same shape, in the rings' dtype.
        """

    def compress_kv(
        self,
        values: Recent,
        gates: Recent,
        compressor: Compressor,
        cos_sin: Tensor,
        compressed: PagedKV,
        step: Step,
    ) -> None:
        """Store a compressed KV entry for each token that completes a group of `ratio` tokens.

        `values` and `gates` are the compressor's f32 projections. `cos_sin` is for the first
        position of each token's group.
        """

    def compress_keys(
        self,
        values: Recent,
        gates: Recent,
        compressor: Compressor,
        cos_sin: Tensor,
        keys: PagedKV,
        step: Step,
    ) -> None:
        """Store an indexer key for each token that completes a group, as `compress_kv` does."""

    def indexer_topk(
        self, queries: Tensor, weights: Tensor, cos_sin: Tensor, keys: PagedKV, step: Step
    ) -> Tensor:
        """Select each token's top-k compressed KV entries by the indexer's scores.

        Takes queries as an input [T, heads * dim] and head weights f32 [T, heads], and returns i32
        [T, top_k]. The indices ascend, and ties go to the earlier entry. A token that sees fewer
        than top_k entries gets them all, and the rest of its list is unspecified.
        """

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
        """Attend to the window KV and to the compressed KV, if the layer has any.

        Of the compressed KV a token sees its `topk_indices`, i32 [T, top_k], or without them every
        entry that is complete. `sinks` is f32 [heads]. Takes queries before their norm and RoPE,
        and returns outputs with RoPE undone; both are inputs [T, heads * head_dim].

        Unless `causal`, each token sees all tokens of its span and the whole window that ends just
        before the span: positions max(0, start - window) to end - 1. Such a step has no compressed
        KV and no padding.
        """

    def store_window(self, recents: Sequence[Recent], step: Step) -> None:
        """Copy this step's values into their rings. Must follow every read of those rings."""

    def route(self, logits: Tensor, router: Router, tokens: Tensor) -> Routing:
        """Select and weigh each token's MoE experts, from f32 [T, experts] and i32 [T] ids."""

    def moe(self, x: Tensor, weights: Experts, routing: Routing | None) -> Tensor:
        """Run SwiGLU experts: input [T, D] -> f32 [T, used, D], scaled by the routing weights.

        With no routing, every token takes the one shared expert, with weight 1. A backend may round
        the inputs of integer weights to int8, and a GPU may give a large step's outputs as bf16.
        The outputs of experts that have no slot are unspecified.
        """

    def sum_parts(self, parts: Tensor, held: Held | None = None) -> Tensor:
        """Add each token's parts, first to last: [T, parts, D] -> f32 [T, 1, D].

        With `held`, the parts are what `moe` gave, and those of other experts are left out.
        """

    def sample(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        """Sample token ids: f32 [rows, vocab] -> i32 [rows], or -1 for a row with NaN or inf."""

    def fork_join(self, first: Callable[[], A], second: Callable[[], B]) -> tuple[A, B]:
        """Run two independent functions, at once if the backend can. Nests two deep."""


class V41Ops(Ops, Protocol):
    """The further operations that V4.1 needs. Opened for it, some of the others differ too:

    - `hc_pre` mixes the copies by `Residual.pre`, and its residual still has a `pre`. Once
      `hc_mixing` has run, that is this sub-layer's own, for the next one to use.
    - `window_kv` and `attend` use its formats in `ops.kv_format`.
    - `attend` does not normalise the queries, and `indexer_topk` has no Hadamard transform.
    - `compress_kv` and `compress_keys` are never called.
    """

    def pool(self, values: Recent, gates: Recent, ratio: int, step: Step) -> Tensor:
        """Sum the values of the group that each token completes, by the softmax of their gates.

        The result is f32 [T, head_dim], with zeros for a token that completes no group.
        """

    def encode_kv(self, x: Tensor, gain: Tensor, cos_sin: Tensor) -> Tensor:
        """Make compressed KV entries from f32 [T, head_dim], by RMS norm, RoPE and rounding.

        The result is u8 [T, bytes]: an entry's values, then its scales. Rows of x may be strided.
        """

    def encode_keys(self, x: Tensor, gain: Tensor, cos_sin: Tensor) -> Tensor:
        """Make indexer keys from f32 [T, index_dim], as `encode_kv` makes entries."""

    def store_entries(self, entries: Tensor, paged: PagedKV, step: Step) -> None:
        """Copy the encoded entry or key of each token that completes a group into its page."""

    def indexer_candidates(
        self, queries: Tensor, weights: Tensor, cos_sin: Tensor, keys: PagedKV, step: Step
    ) -> tuple[Tensor, Tensor]:
        """Return what `indexer_topk` does, and each token's candidates, i32 [T, candidate_blocks].

        Those are the blocks of 8 entries with the best visible scores, and always the block of the
        newest visible entry. They ascend, and ties go to the earlier block. A token that sees fewer
        blocks gets them all, and the rest of its list is unspecified.
        """

    def indexer_topk_among(
        self,
        queries: Tensor,
        weights: Tensor,
        cos_sin: Tensor,
        keys: PagedKV,
        step: Step,
        candidates: Tensor,
    ) -> Tensor:
        """Select as `indexer_topk` does, but only among the visible entries of `candidates`."""

    def engram_rows(self, tokens: Recent, ngram_hash: NgramHash, step: Step) -> Tensor:
        """Hash the n-grams that end with each token -> rows of a table, i32 [T, columns].

        `tokens` holds the ids as f32, one to a row, which is exact.
        """

    def engram_gate(self, hidden: Tensor, kv: Tensor, gain: Tensor) -> Tensor:
        """Add Engram's gated value to each copy in f32 [T, S, D], which may be overwritten.

        `kv` is f32 [T, (S + 1) * D]: a key for each copy, then the value. `gain` is f32 [S, D].
        """

    def as_input(self, x: Tensor) -> Tensor:
        """Convert f32 values of a modest size to an input."""


Rehearsal = Callable[[Sequence[int]], None]
"""A function that runs steps of padding only: at least one for each given number of tokens."""


class BackendOps(Ops, Protocol):
    """The ops as `Backend.open` returns them, with what a stage needs of them while it loads."""

    def sibling(self, config: Config) -> Ops:
        """Return ops for a drafter of other sizes, which runs and compiles with this model."""

    def warm_up(self, rehearse: Rehearsal, chunk: int, progress: Progress) -> None:
        """Compile and load every kernel that a step of up to `chunk` tokens can use."""
