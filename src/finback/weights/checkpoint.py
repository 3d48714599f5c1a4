"""A model's files as plain data: what the model is, and where each tensor's bytes lie.

Only headers are read here. Every tensor of a `Checkpoint` lies whole inside its files, but they may
hold only some layers: what a stage needs is checked when it is asked for.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from finback.core.config import Config, Vocabulary
from finback.core.errors import ModelFileError
from finback.weights.containers import open_layout
from finback.weights.faults import naming
from finback.weights.gguf.reap import KEEP_COUNT
from finback.weights.hub.cache import locate
from finback.weights.schema import (
    EMBEDDING,
    ENGRAM_TABLE,
    LAYER_PREFIX,
    OUTPUT,
    TensorSpec,
    engram_tables,
    layer_prefix,
    stage_tensors,
)
from finback.weights.tensors import TensorInfo as TensorInfo

if TYPE_CHECKING:
    from finback.weights.drafters.schema import DrafterWeights

DEMO_PATH = Path(__file__).with_name("demo.gguf")


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """An opened model: its hyper-parameters, its vocabulary and the table of its tensors."""

    path: Path  # as the user named it: a file, one of several, or a folder
    name: str
    config: Config
    vocabulary: Vocabulary
    tensors: Mapping[str, TensorInfo] = field(repr=False)
    files: tuple[Path, ...] = ()  # the files that hold the tensors
    # For each tensor whose file does not exist, the path that the file should have.
    absent: Mapping[str, Path] = field(default_factory=dict, repr=False)
    drafter: DrafterWeights | None = None  # goes wherever the head does
    _checked: dict[tuple[range, bool, bool], list[TensorInfo]] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )
    # The memo of `shards.shard_tensor`: by name, rank and ranks, the whole tensor and its part.
    sharded: dict[tuple[str, int, int], tuple[TensorInfo, TensorInfo]] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    def require(self, layers: range, *, embedding: bool, head: bool) -> list[TensorInfo]:
        """Exactly the tensors that such a stage loads, each checked for its shape and format."""
        tensors = list(self._part(range(0), embedding=embedding))
        for layer in layers:
            tensors += self._part(range(layer, layer + 1))
        return tensors + self._part(range(0), head=head)

    def require_tables(self, layers: range) -> list[TensorInfo]:
        """The Engram tables that these layers read from the host, checked in the same way."""
        return [self._matching(spec) for spec in engram_tables(self.config, layers)]

    def holds(self, layers: range, *, embedding: bool, head: bool) -> bool:
        """Whether the files name every tensor that such a stage loads."""
        specs = stage_tensors(self.config, layers, embedding=embedding, head=head)
        tables = engram_tables(self.config, layers)
        return all(spec.name in self.tensors for spec in (*specs, *tables))

    def kv_cache_layers(self, layers: range, *, head: bool) -> tuple[Config, range]:
        """The configuration and layers of such a stage's KV cache, a drafter's blocks included."""
        if not (head and self.drafter):
            return self.config, layers
        return self.drafter.checkpoint.config, range(layers.start, self.drafter.design.layers.stop)

    def routed_experts(self, layer: int) -> list[TensorInfo]:
        """The gate, up and down matrices of all of a layer's routed experts."""
        names = (f"{layer_prefix(layer)}ffn_{part}_exps.weight" for part in ("gate", "up", "down"))
        return [self.tensors[name] for name in names]

    def expert_bytes(self, layer: int) -> int:
        """The size of one of a layer's routed experts."""
        return sum(tensor.nbytes // tensor.shape[0] for tensor in self.routed_experts(layer))

    @property
    def layer_tensors(self) -> list[TensorInfo]:
        """All of the layers' tensors, without the embedding, the head and the Engram tables."""
        return [
            tensor
            for name, tensor in self.tensors.items()
            if name.startswith(LAYER_PREFIX) and not name.endswith(ENGRAM_TABLE)
        ]

    @property
    def layer_bytes(self) -> int:
        """The size of `layer_tensors`."""
        return sum(each.nbytes for each in self.layer_tensors)

    def declared_layers(self) -> range:
        """The layers that the files are meant to hold: all, unless they are one node's part."""
        every = range(self.config.layers)
        names = (*self.tensors, *self.absent)
        named = {name.split(".")[1] for name in names if name.startswith(LAYER_PREFIX)}
        held = [layer for layer in every if str(layer) in named]
        return range(held[0], held[-1] + 1) if held else every

    def require_declared(self) -> list[TensorInfo]:
        """Every tensor that the files are meant to hold, checked. A missing file is a fault."""
        layers = self.declared_layers()
        whole = len(layers) == self.config.layers
        weights = self.require(
            layers,
            embedding=whole or EMBEDDING in self.tensors,
            head=whole or OUTPUT in self.tensors,
        )
        return weights + self.require_tables(layers)

    @property
    def pinnable_files(self) -> tuple[Path, ...]:
        """The files to pin for expert offload: none, unless the experts are usable in place."""
        experts = (tensor for name, tensor in self.tensors.items() if "_exps." in name)
        return self.files if all(tensor.in_place for tensor in experts) else ()

    def _part(
        self, layers: range, *, embedding: bool = False, head: bool = False
    ) -> list[TensorInfo]:
        """One part's checked tensors, memoised because a planner asks hundreds of times."""
        key = (layers, embedding, head)
        if key not in self._checked:
            specs = stage_tensors(self.config, layers, embedding=embedding, head=head)
            self._checked[key] = [self._matching(spec) for spec in specs]
        return self._checked[key]

    def _matching(self, spec: TensorSpec) -> TensorInfo:
        tensor = self.tensors.get(spec.name)
        if tensor is None:
            with naming(self.absent.get(spec.name, self.path)):
                raise ModelFileError(self._why_missing(spec.name))
        with naming(tensor.path):
            if tensor.shape != spec.shape:
                pruned = f", with {KEEP_COUNT}," if self.config.kept_experts else ""
                raise ModelFileError(
                    f"tensor {spec.name} has the shape {list(tensor.shape)}, "
                    f"and the hyper-parameters{pruned} call for {list(spec.shape)}"
                )
            spec.check_format(spec.name, tensor.format)
        return tensor

    def _why_missing(self, name: str) -> str:
        if name in self.absent:
            return f"the file does not exist, and has tensor {name}. Resume the download"
        layers = range(self.config.layers)
        held = [
            layer for layer in layers if f"{layer_prefix(layer)}attn_norm.weight" in self.tensors
        ]
        if not held or len(held) == len(layers) or held[-1] - held[0] >= len(held):
            return f"tensor {name} is missing"
        last = "output" if held[-1] == layers[-1] and OUTPUT in self.tensors else held[-1]
        return (
            f"tensor {name} is missing, since it holds only layers {held[0]} to {held[-1]} of "
            f"{len(layers)}. Name a folder that has the other files too, or run a node of a "
            f"cluster with --layers {held[0]}:{last}"
        )


def model_location(model: str | os.PathLike[str]) -> Path:
    """The path of a model that is given as a file, a folder, a pulled name or "demo"."""
    return DEMO_PATH if model == "demo" else locate(model)


def open_checkpoint(model: str | os.PathLike[str]) -> Checkpoint:
    """Read the headers of a model: a file, a folder, a pulled name, or the string "demo"."""
    path = model_location(model)
    layout = open_layout(path)
    config, vocabulary = layout.main_model()
    return Checkpoint(
        path=path,
        name=os.fsencode(layout.name).decode(errors="replace"),  # JSON takes no stray bytes
        config=config,
        vocabulary=replace(vocabulary, chat_format=config.architecture),
        tensors=layout.tensors(),
        files=layout.files,
        absent=layout.absent,
    )
