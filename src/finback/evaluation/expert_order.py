"""Finds two layers whose routed experts have changed places, from the weights alone.

A model survives that well enough to answer easy questions. But training makes a layer's routed
experts write to the hidden state in the directions that its shared expert does. So the channels of
their down matrices are correlated in a like pattern, which is less like any other layer's.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from finback.ops.reference.blocks import Decoder
from finback.weights.checkpoint import Checkpoint
from finback.weights.schema import layer_prefix
from finback.weights.tensors import TensorInfo, TensorReader

CHANNELS = 512  # of the hidden state, and
EXPERTS = 8  # of a layer, that are sampled
MIN_SIGMAS = 6  # by which a likeness must lead, where chance has a sigma of √2 / channels
MIN_RATIO = 1.25  # likewise, of a foreign likeness to a layer's own


@dataclass(frozen=True)
class ExpertOrder:
    """Which layers' routed experts clearly belong where they are, and which clearly do not."""

    layers: int
    in_place: int
    swapped: list[tuple[int, int]]

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self:
        layers, decoder = checkpoint.declared_layers(), Decoder(torch.device("cpu"))
        with TensorReader() as files:

            def patterns(kind: str) -> Tensor:
                names = (f"{layer_prefix(layer)}ffn_down_{kind}.weight" for layer in layers)
                samples = (_sample(checkpoint.tensors[name], files, decoder) for name in names)
                return torch.stack([_pattern(sample) for sample in samples])

            likeness = patterns("exps") @ patterns("shexp").T
        chance = math.sqrt(2) / min(CHANNELS, checkpoint.config.hidden_size)
        return cls._from_likeness(likeness.tolist(), layers, MIN_SIGMAS * chance)

    @classmethod
    def _from_likeness(cls, likeness: Sequence[list[float]], layers: range, lead: float) -> Self:
        """Judge the cosine of each layer's routed pattern, by row, with each shared one."""
        best = [row.index(max(row)) for row in likeness]

        def is_foreign(at: int) -> bool:
            own, other = likeness[at][at], likeness[at][best[at]]
            return other > max(own + lead, MIN_RATIO * own, lead)

        # Only a mutual preference counts: one shared expert may resemble every layer's.
        pairs = [(a, b) for a, b in enumerate(best) if a < b and best[b] == a]
        return cls(
            layers=len(layers),
            in_place=sum(a == b and likeness[a][a] > lead for a, b in enumerate(best)),
            swapped=[(layers[a], layers[b]) for a, b in pairs if is_foreign(a) and is_foreign(b)],
        )


def _sample(down: TensorInfo, files: TensorReader, decoder: Decoder) -> Tensor:
    """The first rows of a few experts' down matrices, side by side: f32 [channels, n]."""
    *stack, height, _ = down.shape
    count, rows = math.prod(stack), min(height, CHANNELS)
    each = down.nbytes // count
    starts = range(0, down.nbytes, max(count // EXPERTS, 1) * each)
    stored = (torch.from_numpy(files.read(down, start, each // height * rows)) for start in starts)
    return torch.cat([decoder.decode(down.format, part.view(rows, -1)) for part in stored], dim=1)


def _pattern(rows: Tensor) -> Tensor:
    """The cosine between each two rows, as one vector of length 1."""
    rows = torch.nn.functional.normalize(rows, dim=1)
    return torch.nn.functional.normalize((rows @ rows.T).fill_diagonal_(0).flatten(), dim=0)
