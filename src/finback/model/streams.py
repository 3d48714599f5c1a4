"""The only activation that crosses a stage boundary."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Streams:
    """A type of its own, so that an embedding cannot be passed in its place."""

    values: Tensor  # f32 [tokens, streams, width]
