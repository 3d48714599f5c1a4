"""A few layers with a model's shapes and formats and random weights, to check and time kernels on.

They launch exactly the kernels that the model does, so nothing is compiled twice. No file is read,
so the outcome is the same for every file of a kind, and damaged weights are not blamed on a GPU.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import torch
from torch import Tensor

from finback.core.config import Config, Sharing
from finback.core.placement import WHOLE, Capacity, Shard
from finback.model.cuts import carried, token_shape
from finback.model.forward import HiddenStates, Transformer
from finback.model.kv_cache import KVCache
from finback.model.loader import WeightLoader
from finback.model.ranks import ALONE
from finback.model.rope import Rope
from finback.model.v41.forward import transformer_for
from finback.model.weights import (
    PendingRows,
    ResidentExperts,
    ResidentRows,
    RoutedExperts,
    ShardedExperts,
)
from finback.ops.interface import Ops
from finback.ops.operands import Experts, Matrix
from finback.ops.reference.rounding import Fp4Entries, Fp4Keys
from finback.ops.triton import transfers
from finback.ops.triton.backend import TritonOps
from finback.weights.checkpoint import Checkpoint, TensorInfo
from finback.weights.formats import F32, I32
from finback.weights.shards import shard_config
from finback.weights.synth.fill import fill
from finback.weights.synth.mixes import MIXES
from finback.weights.synth.recipes import recipes

# Both are prime, so that a wrong row or expert is unlikely to hold the same values.
DISTINCT_BLOCKS = 65_521  # a tensor repeats so many, since making them all would take seconds
DISTINCT_EXPERTS = 7  # a layer repeats so many, since the reference must decode each one
DISTINCT_ROWS = 251  # of an Engram table


@dataclass(frozen=True)
class Blueprint:
    """The parts of a checkpoint that a random model stands for."""

    checkpoint: Checkpoint
    layers: range
    head: bool = True
    offloaded: bool = False  # whether experts reach the GPU as an expert cache's do
    shard: Shard = WHOLE

    @classmethod
    def whole(cls, checkpoint: Checkpoint) -> "Blueprint":
        """All that a checkpoint's files hold, which may be only one node's layers."""
        head = checkpoint.holds(range(0), embedding=False, head=True)
        return cls(checkpoint, checkpoint.declared_layers(), head)

    @property
    def config(self) -> Config:
        """The sizes that its ops compute with."""
        return shard_config(self.checkpoint.config, self.shard)

    def kinds(self) -> dict[str, int]:
        """A description of each kind of attention and of MoE, with the first layer that has it."""
        kinds: dict[str, int] = {}
        for index in self.layers:
            spec = self.checkpoint.config.layer(index)
            tensors = self.checkpoint.require(range(index, index + 1), embedding=False, head=False)
            of_moe = [each for each in tensors if "ffn" in each.name or "exp" in each.name]
            of_attention = [each for each in tensors if each not in of_moe]
            confined = spec.attention.has_indexer and spec.candidates_from is not None
            among = " among candidates" if confined else ""
            picks = " picking candidates" if spec.starts_decoder else ""
            kinds.setdefault(f"{spec.attention}{among}{picks} {_formats(of_attention)}", index)
            kinds.setdefault(f"{spec.experts} by {spec.routing} {_formats(of_moe)}", index)
        return kinds

    def describe(self) -> str:
        """All that decides which kernels the parts use."""
        head = self.checkpoint.require(range(0), embedding=False, head=self.head)
        return repr((self.config, sorted(self.kinds()), _formats(head), self.offloaded, self.shard))


def _formats(tensors: Sequence[TensorInfo]) -> str:
    return " ".join(tensor.format.name for tensor in tensors)


class RandomWeights:
    """Makes a blueprint's weights on the device of `ops`, and can keep them as a file has them."""

    def __init__(self, blueprint: Blueprint, ops: TritonOps, *, keep_stored: bool) -> None:
        self._blueprint = blueprint
        self._config = blueprint.checkpoint.config
        self._ops = ops
        self._device = ops.launch.device
        self._keep_stored = keep_stored
        self._recipes = {each.name: each for each in recipes(self._config, MIXES["q2"])}
        self._stored: dict[int, Matrix] = {}  # by the address of the packed matrix
        self._experts: dict[tuple[str, int], Experts] = {}  # which like layers share
        self._source = torch.Generator(self._device).manual_seed(0)

    def model(self, capacity: Capacity) -> Transformer:
        """The first layer of each kind, and the head. It has no embedding."""
        blueprint, config = self._blueprint, self._config
        loader = WeightLoader(blueprint.checkpoint, cast(Ops, self), self._read, blueprint.shard)
        indices = sorted(set(blueprint.kinds().values()))
        layers = [loader.layer(index, self._routed(index), self._table()) for index in indices]
        held = range(indices[0], indices[-1] + 1) if indices else range(0)
        kv_cache = KVCache(config, held, capacity, self._device, roundings=True)
        # Its last layer is followed by the head, wherever the blueprint ends.
        build = transformer_for(
            config, range(blueprint.layers.start, config.layers), roundings=True
        )
        return build(
            ops=self._ops,
            rope=Rope(config, self._device),
            embedding=None,
            layers=[(layer, kv_cache.layers[layer.index]) for layer in layers],
            head=loader.head() if blueprint.head else None,
            kv_cache=kv_cache,
            ranks=ALONE if blueprint.shard == WHOLE else _Echo(blueprint.shard),
        )

    def stored(self, packed: Matrix) -> Matrix:
        """A packed matrix in a file's order. Expert e is member e % count of the result."""
        return self._stored[packed.data.data_ptr()]

    def hidden(self, positions: Sequence[int]) -> HiddenStates:
        """What enters the blueprint's first layer, for tokens at these positions."""
        config, count, layers = self._config, len(positions), self._blueprint.layers
        first = layers.start if layers else config.layers
        if (parts := carried(config, first)) is None:
            return HiddenStates(self._normal(count, *token_shape(config, first)))
        kv = torch.cat(Fp4Entries().encode(self._normal(count, config.head_dim)), dim=1)
        keys = torch.cat(Fp4Keys().encode(self._normal(count, config.index_dim)), dim=1)
        # The first entries are a valid top k, and the newest blocks are valid candidates.
        top_k = torch.arange(parts.top_k, dtype=torch.int32, device=self._device).repeat(count, 1)
        newest = top_k.new_tensor(positions)[:, None] // Sharing.block_entries
        candidates = torch.arange(parts.candidates, dtype=torch.int32, device=self._device)
        candidates = candidates + (newest + 1 - parts.candidates).clamp(min=0)
        copies, pre = self._normal(count, parts.copies), self._normal(count, parts.pre).sigmoid()
        every = zip((copies, pre, kv, keys, top_k, candidates), parts, strict=True)
        return HiddenStates(torch.cat([part.view(torch.float32) for part, n in every if n], dim=1))

    def last_hidden(self, num_tokens: int) -> HiddenStates:
        """What enters the head."""
        shape = token_shape(self._config, self._config.layers)
        return HiddenStates(self._normal(num_tokens, *shape))

    def pack(self, matrix: Matrix) -> Matrix:
        return self._kept(self._ops.pack(matrix), matrix)

    def embed(self, table: Matrix, tokens: Tensor) -> Tensor:
        return self._ops.embed(table, tokens)

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._source, device=self._device)

    def _table(self) -> "_RepeatedRows | None":
        if (engram := self._config.engram) is None:
            return None
        data = self._normal(DISTINCT_ROWS, engram.row_values).view(torch.uint8).view(1, -1)
        return _RepeatedRows(Matrix(F32, (1, DISTINCT_ROWS, engram.row_values), data))

    def _kept(self, packed: Matrix, stored: Matrix) -> Matrix:
        if self._keep_stored:
            self._stored[packed.data.data_ptr()] = stored
        return packed

    def _read(self, tensor: TensorInfo) -> Tensor:
        if tensor.format == I32:
            return self._hash_table(tensor).view(torch.uint8)
        format = tensor.format
        blocks = min(tensor.nbytes // format.block_bytes, DISTINCT_BLOCKS)
        shape = (blocks * format.block_values,)
        recipe = replace(self._recipes[tensor.name], shape=shape, format=format)
        if len(tensor.shape) > 1:  # the faintest would lose more in f16 than any real weights do
            recipe = replace(recipe, std=max(recipe.std, tensor.shape[-1] ** -0.5))
        distinct = np.empty(recipe.nbytes, np.uint8)
        fill(distinct, recipe, experts=0, seed=0)
        repeats = math.ceil(tensor.nbytes / recipe.nbytes)
        return torch.from_numpy(distinct).to(self._device).repeat(repeats)[: tensor.nbytes]

    def _hash_table(self, tensor: TensorInfo) -> Tensor:
        vocab, used = tensor.shape
        experts = self._config.layer(int(tensor.name.split(".")[1])).experts
        first = torch.randint(experts, (vocab, 1), generator=self._source, device=self._device)
        return ((first + torch.arange(used, device=self._device)) % experts).int()

    def _routed(self, layer: int) -> RoutedExperts:
        tensors, spec = self._blueprint.checkpoint.routed_experts(layer), self._config.layer(layer)
        kind, shard = (_formats(tensors), spec.experts), self._blueprint.shard
        if kind not in self._experts:
            stored = [self._distinct_experts(tensor) for tensor in tensors]
            members = torch.arange(spec.experts, device=self._device) % DISTINCT_EXPERTS
            place = self._resident if shard == WHOLE else self._in_slots
            if self._blueprint.offloaded:
                place = self._fetched
            experts = self._experts[kind] = place(stored, members)
            for each in zip((experts.gate, experts.up, experts.down), stored, strict=True):
                self._kept(*each)
        experts = replace(self._experts[kind], limit=spec.expert_limit)
        if shard == WHOLE:
            return ResidentExperts(experts)
        return ShardedExperts(experts, shard.of(spec.experts))

    def _distinct_experts(self, tensor: TensorInfo) -> Matrix:
        shape = (DISTINCT_EXPERTS, tensor.shape[1], tensor.shape[2])
        data = self._read(replace(tensor, shape=shape))
        return Matrix(tensor.format, shape, data.view(DISTINCT_EXPERTS, -1))

    def _resident(self, stored: Sequence[Matrix], members: Tensor) -> Experts:
        gate, up, down = (
            Matrix(each.format, (len(members), *each.shape[1:]), each.data[members])
            for each in map(self._ops.pack, stored)
        )
        return Experts(gate, up, down, limit=0.0)

    def _in_slots(self, stored: Sequence[Matrix], members: Tensor) -> Experts:
        gate, up, down = map(self._ops.pack, stored)
        return Experts(gate, up, down, limit=0.0, slots=_slots(members))

    def _fetched(self, stored: Sequence[Matrix], members: Tensor) -> Experts:
        """Fetch the experts from host memory into expert slots, in reverse order."""
        config, device, distinct = self._config, self._device, range(DISTINCT_EXPERTS)
        size = sum(each.data.shape[1] for each in stored)
        records = torch.zeros(DISTINCT_EXPERTS, size, dtype=torch.uint8, device=device)
        formats = [each.format for each in stored]
        in_slots = transfers.experts_over(records, formats, config.expert_size, config.hidden_size)
        on_gpu = device.type == "cuda"
        sources = [each.data.cpu().pin_memory() if on_gpu else each.data for each in stored]
        pairs = [each for expert in distinct for each in (expert, distinct[-1] - expert)]
        moves = torch.tensor([DISTINCT_EXPERTS, *pairs], dtype=torch.int32, device=device)
        transfers.fetch(
            self._ops.launch, sources, sources, members.int(), in_slots, moves, distinct
        )
        if on_gpu:
            torch.cuda.synchronize(device)  # the sources are about to be freed
        return replace(in_slots, slots=_slots(distinct[-1] - members))


def _slots(of_experts: Tensor) -> Tensor:
    return torch.nn.functional.pad(of_experts, (0, 1), value=-1).int()


class _RepeatedRows(ResidentRows):
    """An Engram table of any length, in which a few rows repeat."""

    def request(self, ops: Ops, numbers: Tensor, /, *, pauses: bool) -> PendingRows:
        return super().request(ops, numbers % self.table.shape[1], pauses=pauses)


@dataclass(frozen=True)
class _Echo:
    """The `Ranks` of a tensor split in which the others have computed what this one has."""

    shard: Shard

    def all_reduce(self, ops: Ops, outputs: tuple[Tensor, ...], /) -> tuple[Tensor, ...]:
        part = torch.stack(outputs).sum(0)
        return (ops.sum_parts(part.view(1, 1, -1).repeat(1, self.shard.ranks, 1)).view_as(part),)

    def all_gather(self, columns: Tensor, /) -> Tensor:
        return columns.repeat(1, self.shard.ranks)
