"""Which tensors a drafter has, under the names that finback gives them.

A drafter's blocks are ordinary window-only layers, numbered after the main model's, and its own
mHC head is named like the main model's. So all that sizes, names or loads a layer serves a drafter
too. The embedding and the output matrix are borrowed.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from finback.core.config import Config
from finback.weights.checkpoint import Checkpoint
from finback.weights.schema import OUTPUT, TensorSpec, layer_prefix, stage_tensors, weight
from finback.weights.tensors import TensorInfo

Kind = Literal["mtp", "dspark"]


@dataclass(frozen=True, kw_only=True)
class Design:
    """What a drafter adds to the hyper-parameters of its main model."""

    kind: Kind
    layers: range  # the numbers of its blocks

    # DSpark only
    block_size: int = 0  # tokens drafted at once
    noise_token: int = 0  # stands for each token that is not drafted yet
    taps: tuple[int, ...] = ()  # the main model's layers whose outputs it reads; in V4.1, inputs
    markov_rank: int = 0


@dataclass(frozen=True)
class DrafterWeights:
    """An opened drafter: its design, and where its tensors lie."""

    design: Design
    checkpoint: Checkpoint  # only the drafter's tensors, and a configuration that has its blocks

    @property
    def held(self) -> list[TensorInfo]:
        """The tensors on the device: each block's KV projection twice, and no confidence head."""
        tensors = self.checkpoint.tensors
        once = [tensor for name, tensor in tensors.items() if name != "confidence.weight"]
        again = [tensors[f"{layer_prefix(layer)}attn_kv.weight"] for layer in self.design.layers]
        return once + again

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.held)


def with_blocks(main: Config, design: Design) -> Config:
    """The main model's configuration, with the drafter's blocks as further layers."""
    return main.with_window_layers(len(design.layers))


def drafter_tensors(config: Config, design: Design) -> Iterator[TensorSpec]:
    """The tensors that a drafter of this design has. `config` must include its blocks."""
    hidden_size = config.hidden_size
    if design.kind == "mtp":
        yield from (weight(name, hidden_size) for name in ("enorm", "hnorm"))
        yield from (weight(name, hidden_size, hidden_size) for name in ("e_proj", "h_proj"))
    else:
        yield weight("main_proj", hidden_size, len(design.taps) * hidden_size)
        yield weight("main_norm", hidden_size)
        yield weight("markov_w1", config.vocab, design.markov_rank)
        yield weight("markov_w2", config.vocab, design.markov_rank)
        yield weight("confidence", 1, hidden_size + design.markov_rank)
    for spec in stage_tensors(config, design.layers, embedding=False, head=True):
        if spec.name != OUTPUT:
            yield spec
