"""The weights of a range of layers, and which of the checkpoint's tensors each one is."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from finback.core.config import INDEXED_RATIO
from finback.ops.interface import Ops
from finback.ops.operands import Compressor, Experts, HyperConnection, Matrix, Router, Routing, Step
from finback.weights.checkpoint import Checkpoint, TensorInfo
from finback.weights.formats import F16, Format

ExpertPredictor = Callable[[], Tensor]
"""Gives the next layer's likely experts for a step's first row, best first: i32 [1, used]."""


@dataclass(frozen=True)
class Stack:
    """Projections of one input. Those of one format are joined, to share a launch."""

    joined: tuple[tuple[Matrix, Mapping[str, int]], ...]  # with the name and size of each part


@dataclass(frozen=True)
class Indexer:
    queries: Matrix
    compressor: Compressor


@dataclass(frozen=True)
class Attention:
    latents: Stack  # q, kv
    pooling: Stack  # values, gates; with an indexer also key_values, key_gates, head_weights
    q_norm: Tensor
    q_b: Matrix
    kv_norm: Tensor
    sinks: Tensor
    output_a: Matrix  # one member for each group of heads
    output_b: Matrix
    compressor: Compressor | None
    indexer: Indexer | None
    causal: bool = True  # if not, a span's rows all see each other, and none of them is kept


class RoutedExperts(Protocol):
    """A layer's routed experts, which need not all be on the device until they are used."""

    def prepare(self, router: Router, step: Step) -> None:
        """The layer is starting: a chance to fetch experts while its attention runs."""

    def apply(
        self, ops: Ops, x: Tensor, routing: Routing, step: Step, guess: ExpertPredictor
    ) -> Tensor:
        """As `Ops.moe`. `guess` may be called until this returns."""


@dataclass(frozen=True)
class ResidentExperts:
    experts: Experts

    def prepare(self, router: Router, step: Step) -> None:
        pass

    def apply(
        self, ops: Ops, x: Tensor, routing: Routing, step: Step, guess: ExpertPredictor
    ) -> Tensor:
        return ops.moe(x, self.experts, routing)


@dataclass(frozen=True)
class Layer:
    index: int
    ratio: int
    attention_input: HyperConnection
    attention: Attention
    experts_input: HyperConnection
    scores: Matrix
    router: Router
    routed: RoutedExperts
    shared: Experts


@dataclass(frozen=True)
class Head:
    input: HyperConnection
    output: Matrix


class WeightLoader:
    """Builds the model's parts from `read`, which puts a tensor's bytes on the device."""

    def __init__(
        self, checkpoint: Checkpoint, ops: Ops, read: Callable[[TensorInfo], Tensor]
    ) -> None:
        self._checkpoint = checkpoint
        self._config = checkpoint.config
        self._ops = ops
        self._read = read

    def embedding(self) -> Matrix:
        return self._stored("token_embd.weight")

    def head(self) -> Head:
        return Head(self._hyper_connection("output_hc", "output_norm"), self._matrix("output"))

    def layer(self, index: int, routed: RoutedExperts | None = None) -> Layer:
        """Loads the routed experts too, unless they are given."""
        config, at = self._config, f"blk.{index}."
        return Layer(
            index=index,
            ratio=config.ratios[index],
            attention_input=self._hyper_connection(at + "hc_attn", at + "attn_norm"),
            attention=self._attention(at, config.ratios[index]),
            experts_input=self._hyper_connection(at + "hc_ffn", at + "ffn_norm"),
            scores=self._matrix(at + "ffn_gate_inp"),
            router=self._router(at, hashed=index < config.hash_layers),
            routed=routed
            or ResidentExperts(self._experts(at, "exps", config.expert_limits[index])),
            shared=self._experts(at, "shexp", config.shared_limits[index]),
        )

    def _attention(self, at: str, ratio: int) -> Attention:
        pooling, compressor, indexer = {}, None, None
        if ratio:
            pooling = {"values": "attn_compressor_kv", "gates": "attn_compressor_gate"}
            compressor = self._compressor(at + "attn_compressor", ratio)
        if ratio == INDEXED_RATIO:
            pooling |= {
                "key_values": "indexer_compressor_kv",
                "key_gates": "indexer_compressor_gate",
                "head_weights": "indexer.proj",
            }
            indexer = Indexer(
                self._matrix(at + "indexer.attn_q_b"),
                self._compressor(at + "indexer_compressor", ratio),
            )
        return Attention(
            latents=self._stack(at, {"q": "attn_q_a", "kv": "attn_kv"}),
            pooling=self._stack(at, pooling),
            q_norm=self._vector(at + "attn_q_a_norm"),
            q_b=self._matrix(at + "attn_q_b"),
            kv_norm=self._vector(at + "attn_kv_a_norm"),
            sinks=self._vector(at + "attn_sinks"),
            output_a=self._matrix(at + "attn_output_a", groups=self._config.out_groups),
            output_b=self._matrix(at + "attn_output_b"),
            compressor=compressor,
            indexer=indexer,
        )

    def _hyper_connection(self, name: str, norm: str) -> HyperConnection:
        fn = self._stored(f"{name}_fn.weight")
        return HyperConnection(
            fn=fn.data.view(torch.float16).view(fn.shape[1:])
            if fn.format == F16
            else self._floats(fn),
            base=self._vector(f"{name}_base"),
            scale=self._vector(f"{name}_scale"),
            gain=self._vector(norm),
        )

    def _compressor(self, name: str, ratio: int) -> Compressor:
        ape = self._floats(self._stored(f"{name}_ape.weight"))
        return Compressor(ratio, ape, self._vector(f"{name}_norm"))

    def _router(self, at: str, *, hashed: bool) -> Router:
        if not hashed:
            return Router(self._floats(self._stored(at + "exp_probs_b.bias"))[0], None)
        info = self._checkpoint.tensors[at + "ffn_gate_tid2eid.weight"]
        return Router(None, self._read(info).view(torch.int32).view(info.shape))

    def _experts(self, at: str, kind: str, limit: float) -> Experts:
        gate, up, down = (self._matrix(f"{at}ffn_{part}_{kind}") for part in ("gate", "up", "down"))
        return Experts(gate, up, down, limit)

    def _stack(self, at: str, names: Mapping[str, str]) -> Stack:
        by_format: dict[Format, dict[str, Matrix]] = {}
        for part, name in names.items():
            matrix = self._stored(f"{at}{name}.weight")
            by_format.setdefault(matrix.format, {})[part] = matrix
        joined = []
        for format, parts in by_format.items():
            sizes = {part: matrix.shape[1] for part, matrix in parts.items()}
            data = torch.cat([matrix.data for matrix in parts.values()], dim=1)
            shape = (1, sum(sizes.values()), self._config.hidden_size)
            joined.append((self._ops.pack(Matrix(format, shape, data)), sizes))
        return Stack(tuple(joined))

    def _matrix(self, name: str, groups: int = 1) -> Matrix:
        return self._ops.pack(self._stored(f"{name}.weight", groups))

    def _vector(self, name: str) -> Tensor:
        return self._floats(self._stored(f"{name}.weight"))[0]

    def _floats(self, small: Matrix) -> Tensor:
        rows = torch.arange(small.shape[1], device=small.data.device)
        return self._ops.embed(small, rows)

    def _stored(self, name: str, groups: int = 1) -> Matrix:
        info = self._checkpoint.tensors[name]
        count = info.shape[0] if len(info.shape) == 3 else groups
        shape = (count, math.prod(info.shape[:-1]) // count, info.shape[-1])
        return Matrix(info.format, shape, self._read(info).view(count, -1))
