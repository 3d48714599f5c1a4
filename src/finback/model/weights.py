"""The weights of a range of layers, as the forward pass takes them. `loader.py` makes them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from torch import Tensor

from finback.core.config import LayerSpec
from finback.ops.interface import Ops
from finback.ops.operands import (
    Compressor,
    Experts,
    Held,
    HyperConnection,
    Matrix,
    NgramHash,
    Router,
    Routing,
    Step,
)

ExpertPredictor = Callable[[], Tensor]
"""Predicts the next layer's experts for a step's first token, best first: i32 [1, used]."""

PendingRows = Callable[[], Tensor]
"""Gives the rows of an Engram table that a step asked for, as f32 [rows, values]. Call it once."""


@dataclass(frozen=True)
class FusedMatrix:
    """Projections of one format, with their rows joined so that they share a GEMM."""

    matrix: Matrix
    members: tuple[int, ...]  # the index of each projection in its `FusedLinear`
    sizes: tuple[int, ...]  # the number of rows of each


@dataclass(frozen=True)
class FusedLinear:
    """Several projections of one input, which take one GEMM for each of their formats."""

    matrices: tuple[FusedMatrix, ...]

    def project(self, ops: Ops, x: Tensor) -> list[Tensor]:
        """Each projection of input [T, D], as f32 [T, its size], in the order they were loaded."""
        outputs: dict[int, Tensor] = {}
        for fused in self.matrices:
            columns = ops.linear(x, fused.matrix).split_with_sizes(fused.sizes, dim=1)
            outputs.update(zip(fused.members, columns, strict=True))
        return [outputs[member] for member in range(len(outputs))]


@dataclass(frozen=True)
class Indexer:
    """The lightning indexer's weights, but for those in `Attention.compressor_inputs`."""

    wq_b: Matrix  # [index_heads * index_dim, q_rank]
    compressor: Compressor | None  # makes the keys, in V4


@dataclass(frozen=True)
class KVSource:
    """The weights by which a V4.1 layer makes compressed KV entries, and keys from those."""

    norm: Tensor  # f32 [head_dim]
    wk: Matrix  # [index_dim, head_dim]
    k_norm: Tensor  # f32 [index_dim]


@dataclass(frozen=True)
class Attention:
    """An attention sub-layer's weights, under the names of DeepSeek's code."""

    wq_a_wkv: FusedLinear  # [q_rank, D] and [head_dim, D]
    q_norm: Tensor  # f32 [q_rank]
    wq_b: Matrix  # [heads * head_dim, q_rank]
    kv_norm: Tensor  # f32 [head_dim]
    # Those that it has of the compressor's wkv and wgate, the indexer's two, and weights_proj.
    compressor_inputs: FusedLinear
    compressor: Compressor | None  # in V4
    source: KVSource | None  # in V4.1
    indexer: Indexer | None
    sinks: Tensor  # f32 [heads]
    wo_a: Matrix  # [out_groups, out_rank, heads * head_dim / out_groups]
    wo_b: Matrix  # [D, out_groups * out_rank]
    causal: bool = True  # if not, a span's tokens all see each other, and their KV is not kept


class RoutedExperts(Protocol):
    """A layer's routed experts, which need not all be on the device until they are used."""

    def prepare(self, router: Router, step: Step) -> None:
        """Note that the layer starts, so that experts can be prefetched during its attention."""

    def apply(
        self, ops: Ops, x: Tensor, routing: Routing, step: Step, predict: ExpertPredictor, /
    ) -> Tensor:
        """Run the routed experts, as `Ops.moe` does. `predict` is valid until this returns."""


@dataclass(frozen=True)
class ResidentExperts:
    """Routed experts that are all on the device, with no expert offload."""

    experts: Experts

    def prepare(self, router: Router, step: Step) -> None:
        pass

    def apply(
        self, ops: Ops, x: Tensor, routing: Routing, step: Step, predict: ExpertPredictor, /
    ) -> Tensor:
        return ops.moe(x, self.experts, routing)


@dataclass(frozen=True)
class ShardedExperts:
    """The routed experts that one rank of a tensor split holds. It sums their outputs."""

    experts: Experts  # with slots
    held: range

    def prepare(self, router: Router, step: Step) -> None:
        pass

    def apply(
        self, ops: Ops, x: Tensor, routing: Routing, step: Step, predict: ExpertPredictor, /
    ) -> Tensor:
        return ops.sum_parts(ops.moe(x, self.experts, routing), Held(routing.experts, self.held))


class EngramRows(Protocol):
    """An Engram table, which is far too large for a GPU and may be on the disk."""

    def request(self, ops: Ops, numbers: Tensor, /, *, pauses: bool) -> PendingRows:
        """Start fetching the rows that i32 [n] names. While a step `pauses`, others may ask."""


@dataclass(frozen=True)
class ResidentRows:
    """An Engram table in memory that the device can read."""

    table: Matrix  # in the file's order

    def request(self, ops: Ops, numbers: Tensor, /, *, pauses: bool) -> PendingRows:
        return partial(ops.embed, self.table, numbers)


@dataclass(frozen=True)
class EngramWeights:
    """The weights of the Engram lookup before a layer."""

    ngram_hash: NgramHash
    table: EngramRows
    wkv: Matrix  # [(hc_mult + 1) * D, the values of a token's rows]
    gate: Tensor  # f32 [hc_mult, D]


@dataclass(frozen=True)
class Layer:
    """One layer's weights: attention and MoE, each with its hyper-connection."""

    index: int
    spec: LayerSpec
    engram: EngramWeights | None
    hc_attn: HyperConnection
    attention: Attention
    hc_ffn: HyperConnection
    router_gate: Matrix  # [experts, D]
    router: Router
    routed: RoutedExperts
    shared: Experts


@dataclass(frozen=True)
class Head:
    """The weights that make logits of the last layer's hidden states."""

    norm: HyperConnection | Tensor  # V4 mixes the copies first; V4.1 has only a gain, f32 [D]
    output: Matrix  # [vocab, D]
