"""Which tensors a drafter has, under the names that finback gives them.

A drafter's blocks are ordinary window-only layers, numbered after the main model's, and its own
mixing of the streams for the head is named like the main model's. So all that sizes, names or
loads a layer serves a drafter too. The embedding and the output matrix are borrowed.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from finback.core.config import Config
from finback.weights.checkpoint import Checkpoint
from finback.weights.schema import TensorSpec, stage_tensors, weight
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
    taps: tuple[int, ...] = ()  # the main model's layers whose streams it reads
    markov_rank: int = 0


@dataclass(frozen=True)
class DrafterWeights:
    design: Design
    checkpoint: Checkpoint  # only the drafter's tensors, and a configuration that has its blocks

    @property
    def held(self) -> list[TensorInfo]:
        """On the device, which has each block's window projection twice, and no confidence head."""
        tensors = self.checkpoint.tensors
        twice = (tensors[f"blk.{layer}.attn_kv.weight"] for layer in self.design.layers)
        return [*(tensors[name] for name in tensors if name != "confidence.weight"), *twice]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.held)


def with_blocks(main: Config, design: Design) -> Config:
    """The main model's configuration, with the drafter's blocks as further layers."""
    return main.with_window_layers(len(design.layers))


def drafter_tensors(config: Config, design: Design) -> Iterator[TensorSpec]:
    """`config` includes the blocks."""
    width = config.hidden_size
    if design.kind == "mtp":
        yield from (weight(name, width) for name in ("enorm", "hnorm"))
        yield from (weight(name, width, width) for name in ("e_proj", "h_proj"))
    else:
        yield weight("main_proj", width, len(design.taps) * width)
        yield weight("main_norm", width)
        yield weight("markov_w1", config.vocab, design.markov_rank)
        yield weight("markov_w2", config.vocab, design.markov_rank)
        yield weight("confidence", 1, width + design.markov_rank)
    for spec in stage_tensors(config, design.layers, embedding=False, head=True):
        if spec.name != "output.weight":
            yield spec
