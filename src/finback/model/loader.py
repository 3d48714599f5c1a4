"""Which of a checkpoint's tensors each weight is, and how it is put on a device."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from finback.core.config import V4, AttentionSpec, EngramTable, LayerSpec
from finback.core.placement import WHOLE, Shard
from finback.model.weights import (
    Attention,
    EngramRows,
    EngramWeights,
    FusedLinear,
    FusedMatrix,
    Head,
    Indexer,
    KVSource,
    Layer,
    ResidentExperts,
    ResidentRows,
    RoutedExperts,
    ShardedExperts,
)
from finback.ops.interface import Ops
from finback.ops.operands import (
    Compressor,
    Experts,
    HyperConnection,
    Matrix,
    NgramHash,
    Router,
)
from finback.weights.checkpoint import Checkpoint, TensorInfo
from finback.weights.formats import F16, Format
from finback.weights.schema import EMBEDDING, ENGRAM_TABLE, layer_prefix
from finback.weights.shards import shard_config, shard_tensor


class WeightLoader:
    """Builds a `shard` of the model's parts from `read`, which puts a tensor on the device."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        ops: Ops,
        read: Callable[[TensorInfo], Tensor],
        shard: Shard = WHOLE,
    ) -> None:
        self._checkpoint = checkpoint
        self._config = shard_config(checkpoint.config, shard)
        self._shard = shard
        self._ops = ops
        self._read = read

    def embedding(self) -> Matrix:
        return self._stored(EMBEDDING)

    def head(self) -> Head:
        return Head(self._head_norm(), self._matrix("output"))

    def layer(
        self, index: int, routed: RoutedExperts | None = None, table: EngramRows | None = None
    ) -> Layer:
        """Load one layer, with its routed experts and any Engram table unless those are given."""
        spec, prefix = self._config.layer(index), layer_prefix(index)
        return Layer(
            index=index,
            spec=spec,
            engram=self._engram(prefix, spec.engram, table) if spec.engram else None,
            hc_attn=self._hyper_connection(prefix + "hc_attn", prefix + "attn_norm"),
            attention=self._attention(prefix, spec.attention),
            hc_ffn=self._hyper_connection(prefix + "hc_ffn", prefix + "ffn_norm"),
            router_gate=self._matrix(prefix + "ffn_gate_inp"),
            router=self._router(prefix, spec),
            routed=routed or self._routed(prefix, spec),
            shared=self._experts(prefix, "shexp", spec.shared_limit),
        )

    def _head_norm(self) -> HyperConnection | Tensor:
        if self._config.architecture == V4:
            return self._hyper_connection("output_hc", "output_norm")
        return self._vector("output_norm")

    def _engram(self, prefix: str, spec: EngramTable, table: EngramRows | None) -> EngramWeights:
        engram = self._config.engram
        assert engram is not None
        gate = self._floats(self._stored(prefix + "engram_gate.weight"))
        integers = partial(torch.tensor, dtype=torch.int64, device=gate.device)
        ngram_hash = NgramHash(
            token_map=integers(engram.token_map),
            pad_class=engram.pad_class,
            multipliers=integers(spec.multipliers),
            primes=integers(spec.primes),
            offsets=integers([0, *accumulate(spec.primes[:-1])]),
        )
        table = table or ResidentRows(self._stored(prefix + ENGRAM_TABLE))
        return EngramWeights(ngram_hash, table, self._matrix(prefix + "engram_kv"), gate)

    def _attention(self, prefix: str, spec: AttentionSpec) -> Attention:
        compressor_inputs: list[str] = []
        compressor = source = indexer = None
        v4 = self._config.architecture == V4
        if spec.has_compressor:
            compressor_inputs.append("attn_compressor_kv")
            if spec.ratio > 1:
                compressor_inputs.append("attn_compressor_gate")
            if v4:
                compressor = self._compressor(prefix + "attn_compressor", spec.ratio)
            else:
                source = KVSource(
                    norm=self._vector(prefix + "attn_compressor_norm"),
                    wk=self._matrix(prefix + "indexer.attn_k"),
                    k_norm=self._vector(prefix + "indexer.k_norm"),
                )
        if spec.has_indexer:
            if v4:
                compressor_inputs += ["indexer_compressor_kv", "indexer_compressor_gate"]
            compressor_inputs.append("indexer.proj")
            indexer = Indexer(
                self._matrix(prefix + "indexer.attn_q_b"),
                self._compressor(prefix + "indexer_compressor", spec.ratio) if v4 else None,
            )
        return Attention(
            wq_a_wkv=self._fused(prefix, ["attn_q_a", "attn_kv"]),
            compressor_inputs=self._fused(prefix, compressor_inputs),
            q_norm=self._vector(prefix + "attn_q_a_norm"),
            wq_b=self._matrix(prefix + "attn_q_b"),
            kv_norm=self._vector(prefix + "attn_kv_a_norm"),
            sinks=self._vector(prefix + "attn_sinks"),
            wo_a=self._matrix(prefix + "attn_output_a", groups=self._config.out_groups),
            wo_b=self._matrix(prefix + "attn_output_b"),
            compressor=compressor,
            source=source,
            indexer=indexer,
        )

    def _hyper_connection(self, name: str, norm: str) -> HyperConnection:
        fn = self._stored(f"{name}_fn.weight")
        if fn.format == F16:
            values = fn.data.view(torch.float16).view(fn.shape[1:])
        else:
            values = self._floats(fn)
        return HyperConnection(
            fn=values,
            base=self._vector(f"{name}_base"),
            scale=self._vector(f"{name}_scale"),
            gain=self._vector(norm),
        )

    def _compressor(self, name: str, ratio: int) -> Compressor:
        ape = self._floats(self._stored(f"{name}_ape.weight"))
        return Compressor(ratio, ape, self._vector(f"{name}_norm"))

    def _router(self, prefix: str, spec: LayerSpec) -> Router:
        if spec.routing == "top_k":
            return Router(self._floats(self._stored(prefix + "exp_probs_b.bias"))[0], None)
        info = self._checkpoint.tensors[prefix + "ffn_gate_tid2eid.weight"]
        return Router(None, self._read(info).view(torch.int32).view(info.shape))

    def _routed(self, prefix: str, spec: LayerSpec) -> RoutedExperts:
        experts = self._experts(prefix, "exps", spec.expert_limit)
        if self._shard == WHOLE:
            return ResidentExperts(experts)
        held = self._shard.of(spec.experts)
        slots = [held.index(each) if each in held else -1 for each in range(spec.experts + 1)]
        table = torch.tensor(slots, dtype=torch.int32, device=experts.gate.data.device)
        return ShardedExperts(replace(experts, slots=table), held)

    def _experts(self, prefix: str, kind: str, limit: float) -> Experts:
        gate, up, down = (
            self._matrix(f"{prefix}ffn_{part}_{kind}") for part in ("gate", "up", "down")
        )
        return Experts(gate, up, down, limit)

    def _fused(self, prefix: str, names: Sequence[str]) -> FusedLinear:
        by_format: dict[Format, dict[int, Matrix]] = {}
        for member, name in enumerate(names):
            matrix = self._stored(f"{prefix}{name}.weight")
            by_format.setdefault(matrix.format, {})[member] = matrix
        fused = []
        for format, members in by_format.items():
            sizes = tuple(matrix.shape[1] for matrix in members.values())
            data = torch.cat([matrix.data for matrix in members.values()], dim=1)
            joined = Matrix(format, (1, sum(sizes), self._config.hidden_size), data)
            fused.append(FusedMatrix(self._ops.pack(joined), tuple(members), sizes))
        return FusedLinear(tuple(fused))

    def _matrix(self, name: str, groups: int = 1) -> Matrix:
        return self._ops.pack(self._stored(f"{name}.weight", groups))

    def _vector(self, name: str) -> Tensor:
        return self._floats(self._stored(f"{name}.weight"))[0]

    def _floats(self, small: Matrix) -> Tensor:
        """A small matrix, dequantised to f32."""
        rows = torch.arange(small.shape[1], device=small.data.device)
        return self._ops.embed(small, rows)

    def _stored(self, name: str, groups: int = 1) -> Matrix:
        """A tensor on the device, still in the file's byte order."""
        info = shard_tensor(self._checkpoint, self._checkpoint.tensors[name], self._shard)
        count = info.shape[0] if len(info.shape) == 3 else groups
        shape = (count, math.prod(info.shape[:-1]) // count, info.shape[-1])
        return Matrix(info.format, shape, self._read(info).view(count, -1))
