"""Which part of each tensor a rank of a tensor split holds.

Attention is divided by output group, routed experts by whole experts, the shared expert along its
inner width, and the head by vocabulary. Every rank holds the other tensors whole. A shard is one
more `TensorInfo`, so it is sized, mapped and read like any tensor.
"""

import math
import re
from dataclasses import dataclass, replace

import numpy as np

from finback.core.config import Config
from finback.core.errors import OptionError
from finback.core.placement import Shard
from finback.weights.checkpoint import Checkpoint
from finback.weights.formats import TILE_COLUMNS
from finback.weights.tensors import Bytes, Extent, Source, TensorInfo, covering_units

_DIVIDED = re.compile(
    r"(blk\.\d+\.)(attn_(?:q_b|sinks|output_[ab])|ffn_[a-z]+_(?:exps|shexp))\.weight|output\.weight"
)


def shard_config(config: Config, shard: Shard) -> Config:
    """The sizes that a rank's ops compute with. It still routes among all of the experts."""
    counts = {"output groups": config.out_groups, "tokens in its vocabulary": config.vocab}
    for name, count in counts.items():
        if count % shard.ranks:
            raise _indivisible(shard, f"it has {count:,} {name}")
    if (experts := min(config.expert_counts())) < shard.ranks:
        raise _indivisible(shard, f"a layer has only {experts} experts")
    heads, groups = config.heads // shard.ranks, config.out_groups // shard.ranks
    return replace(config, heads=heads, out_groups=groups)


def is_divided(name: str) -> bool:
    """Whether a tensor split divides the tensor of this name. If not, each rank holds it whole."""
    return _DIVIDED.fullmatch(name) is not None


def shard_tensor(checkpoint: Checkpoint, tensor: TensorInfo, shard: Shard) -> TensorInfo:
    """The part of one of a checkpoint's tensors that a rank holds, which may be all of it."""
    if shard.ranks == 1:
        return tensor
    key = tensor.name, shard.rank, shard.ranks  # a planner asks hundreds of times
    known = checkpoint.sharded.get(key)
    if known is None or known[0] is not tensor:
        known = checkpoint.sharded[key] = tensor, _part(checkpoint, tensor, shard)
    return known[1]


def _part(checkpoint: Checkpoint, tensor: TensorInfo, shard: Shard) -> TensorInfo:
    if not (divided := _DIVIDED.fullmatch(tensor.name)):
        return tensor
    prefix, name = divided.groups("")
    if name == "attn_output_b":
        return _columns(tensor, shard.of(tensor.shape[1]), shard)
    if name.endswith("_shexp"):
        down = checkpoint.tensors[f"{prefix}ffn_down_shexp.weight"]
        inner = _inner_width(down, shard)
        return _columns(tensor, inner, shard) if name == "ffn_down_shexp" else _rows(tensor, inner)
    return _rows(tensor, shard.of(tensor.shape[0]))


def _inner_width(down: TensorInfo, shard: Shard) -> range:
    """A rank's part of a shared expert, in whole tiles unless there are too few to go round."""
    width, block = down.shape[1], down.format.block_values
    for unit in (math.lcm(block, TILE_COLUMNS), block):
        if width % unit == 0 and width // unit >= shard.ranks:
            units = shard.of(width // unit)
            return range(units.start * unit, units.stop * unit)
    raise _indivisible(shard, f"{down.name} has too few blocks of {down.format.name} in a row")


def _rows(tensor: TensorInfo, rows: range) -> TensorInfo:
    """A range of a tensor's first dimension."""
    shape, each = (len(rows), *tensor.shape[1:]), tensor.nbytes // tensor.shape[0]
    sources: tuple[Source, ...]
    match tensor.sources:
        case [Extent() as stored]:
            sources = (stored.units(rows, each),)
        case [computed]:
            row_bytes = tensor.format.nbytes(tensor.shape[-1:]) if shape[1:] else each
            sources = (_RowParts(computed, rows.start * each, row_bytes, range(row_bytes)),)
        case by_expert:
            sources = by_expert[rows.start : rows.stop]
    return replace(tensor, shape=shape, sources=sources)


def _columns(matrix: TensorInfo, columns: range, shard: Shard) -> TensorInfo:
    """A range of a matrix's inputs."""
    format = matrix.format
    if columns.start % format.block_values or columns.stop % format.block_values:
        raise _indivisible(shard, f"that would cut the {format.name} blocks of {matrix.name}")
    [source] = matrix.sources
    kept = range(format.nbytes((columns.start,)), format.nbytes((columns.stop,)))
    parts = _RowParts(source, 0, format.nbytes(matrix.shape[1:]), kept)
    return replace(matrix, shape=(matrix.shape[0], len(columns)), sources=(parts,))


@dataclass(frozen=True)
class _RowParts:
    """A `Conversion` that keeps the same bytes of each of another source's rows."""

    whole: Source
    start: int  # of the first row, in the bytes of `whole`
    row_bytes: int
    kept: range

    @property
    def unit_bytes(self) -> int:
        return len(self.kept)

    def inputs(self, units: range) -> list[Extent]:
        if isinstance(self.whole, Extent):
            return [self.whole.part(*self._stretch(units))]
        return self.whole.inputs(covering_units(self.whole, *self._stretch(units)))

    def convert(self, units: range, inputs: list[Bytes], out: Bytes) -> None:
        if isinstance(self.whole, Extent):
            [rows] = inputs
        else:
            unit, (start, size) = self.whole.unit_bytes, self._stretch(units)
            covering = covering_units(self.whole, start, size)
            converted = np.empty((len(covering), unit), np.uint8)
            self.whole.convert(covering, inputs, converted)
            rows = converted.ravel()[start % unit :][:size]
        out[:] = rows.reshape(-1, self.row_bytes)[:, self.kept.start : self.kept.stop]

    def _stretch(self, rows: range) -> tuple[int, int]:
        return self.start + rows.start * self.row_bytes, len(rows) * self.row_bytes


def _indivisible(shard: Shard, reason: str) -> OptionError:
    return OptionError(
        f"--tensor-parallel {shard.ranks} cannot divide this model, since {reason}. "
        "Use fewer ranks, or leave the flag out for a layer split."
    )
