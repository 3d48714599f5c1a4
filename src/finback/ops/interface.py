"""The ops, cut where kernels fuse. `ops.reference` defines what each one computes.

An *input* is a tensor in the dtype that the backend multiplies in: f32 in the reference, f16 in
Triton. Only normalised or clamped values, and projections of them, become inputs; the streams and
whatever is added to them stay f32.

`cos_sin` is f32 [T, rope_dim / 2, 2]: the cosine and sine for each rotated pair.
"""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

from torch import Tensor

from finback.core.config import Config
from finback.core.progress import Progress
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

# torch deals out a few streams of each priority in turn. With a priority of their own, streams
# that capture are never ones on which another model is running.
CAPTURE_PRIORITY = -1

A = TypeVar("A")
B = TypeVar("B")


class Ops(Protocol):
    def pack(self, matrix: Matrix) -> Matrix:
        """Rearrange a matrix from the file's order into the backend's, at the same size."""

    def embed(self, table: Matrix, tokens: Tensor) -> Tensor:
        """Rows of a table in the file's order -> f32 [T, D]."""

    def hc_pre(self, residual: Residual, hc: HyperConnection) -> tuple[Tensor, Residual]:
        """Mix the streams and normalise -> input [T, D], and a residual that awaits outputs."""

    def hc_post(self, residual: Residual) -> Tensor:
        """The streams that a residual stands for -> f32 [T, S, D]."""

    def linear(self, x: Tensor, matrix: Matrix, *, as_input: bool = False) -> Tensor:
        """Input [T, count * in] -> f32 or input [T, count * out], group by group."""

    def rms_norm(self, x: Tensor, gain: Tensor) -> Tensor:
        """RMS norm of f32 [T, n] -> input [T, n]."""

    def window_kv(self, kv: Tensor, gain: Tensor, cos_sin: Tensor) -> Tensor:
        """Normalise, rotate and round f32 [T, head_dim] -> the same shape in the rings' dtype."""

    def compress_kv(
        self,
        values: Recent,
        gates: Recent,
        compressor: Compressor,
        cos_sin: Tensor,
        rows: PagedKV,
        step: Step,
    ) -> None:
        """Store a compressed row for each token that completes a group."""

    def compress_keys(
        self,
        values: Recent,
        gates: Recent,
        compressor: Compressor,
        cos_sin: Tensor,
        keys: PagedKV,
        step: Step,
    ) -> None:
        """Store an indexer key for each token that completes a group."""

    def indexer_topk(
        self, queries: Tensor, weights: Tensor, cos_sin: Tensor, keys: PagedKV, step: Step
    ) -> Tensor:
        """The indexer: input [T, heads * dim] and f32 [T, heads] -> i32 [T, top_k].

        Row numbers ascend, and ties go to the earlier row. A token that sees fewer than top_k
        rows gets them all, and the rest of its list is unspecified.
        """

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
        """Attend to the window and the chosen rows, or all visible ones if none are chosen.

        Takes unnormalised, unrotated queries and gives outputs rotated back; both are inputs
        [T, heads * head_dim].

        Unless `causal`, each row sees all rows of its span and the whole window that ends just
        before the span: positions max(0, start - window) to end - 1. Such a step has no
        compressed rows and no padding.
        """

    def store_window(self, recents: Sequence[Recent], step: Step) -> None:
        """Copy this step's values into their rings. Must follow every read of those rings."""

    def route(self, logits: Tensor, router: Router, tokens: Tensor) -> Routing:
        """Choose and weigh experts from f32 [T, experts]."""

    def moe(self, x: Tensor, weights: Experts, routing: Routing | None) -> Tensor:
        """Input [T, D] -> f32 [T, used, D], weighted; with no routing, one expert of weight 1."""

    def sample(self, logits: Tensor, draws: SamplingBatch) -> Tensor:
        """f32 [rows, vocab] -> i32 [rows]; -1 for a row that holds NaN or infinity."""

    def fork_join(self, first: Callable[[], A], second: Callable[[], B]) -> tuple[A, B]:
        """Run two independent pieces of work, at once if the backend can. Does not nest."""


Rehearsal = Callable[[Sequence[int]], None]
"""Runs steps of nothing but padding: at least one of each given number of tokens."""


class BackendOps(Ops, Protocol):
    """The ops as `Backend.open` returns them, with what a stage needs of them while it loads."""

    def sibling(self, config: Config) -> Ops:
        """Ops for a drafter of other sizes, which run in the same steps and compile with these."""

    def warm_up(self, rehearse: Rehearsal, chunk: int, progress: Progress) -> None:
        """Compile and load every kernel that a step of up to `chunk` tokens can use."""
