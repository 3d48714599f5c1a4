"""The weights, state and step data that ops take. Every backend shares these layouts.

Shapes use T for the rows (tokens) of a step, S for the streams and D for the model's width.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from finback.weights.formats import Format

PADDING_END = 2**30  # see `Step`


@dataclass(frozen=True)
class Matrix:
    """Packed weights: in the file's byte order, or in a backend's own after `Ops.pack`."""

    format: Format
    shape: tuple[int, int, int]  # (count, out, in); count is 1, the groups or the experts
    data: Tensor  # u8 [count, bytes of one]; in a cache, an expert's three lie side by side


@dataclass(frozen=True)
class HyperConnection:
    """Mixes the streams into one normalised input. The head's has no way back into them."""

    fn: Tensor  # f16 or f32 [mixes, S * D]; mixes is S * (S + 2), or S for the head
    base: Tensor  # f32 [mixes]
    scale: Tensor  # f32 [3], or [1] for the head
    gain: Tensor  # f32 [D], of the norm that follows


@dataclass(frozen=True)
class Compressor:
    """Pools `ratio` tokens into a row of `gain`'s width.

    An indexed layer's projections are twice that wide: a token gives its first half to the
    next row and its second half to its own.
    """

    ratio: int
    ape: Tensor  # f32 [ratio, lanes], added to the gates
    gain: Tensor  # f32 [width]

    @property
    def overlaps(self) -> bool:
        return self.ape.shape[1] != self.gain.shape[0]


@dataclass(frozen=True)
class Router:
    """Has exactly one of its two ways to choose experts."""

    bias: Tensor | None  # f32 [experts]: the best of score + bias
    table: Tensor | None  # i32 [vocab, used]: by token id


@dataclass(frozen=True)
class Experts:
    gate: Matrix
    up: Matrix
    down: Matrix
    limit: float  # the SwiGLU clamp
    # When the matrices are a cache: i32 [experts + 1], each expert's member or -1, then -1.
    slots: Tensor | None = None


@dataclass(frozen=True)
class Routing:
    experts: Tensor  # i32 [T, used]
    weights: Tensor  # f32 [T, used]


@dataclass(frozen=True)
class Residual:
    """The streams, with the last sub-layer's output still to be mixed in.

    Stands for `post ⊗ Σ outputs + combᵀ · hidden`. Deferring that lets the next sub-layer
    write and read the streams in one pass. An op that takes a residual may overwrite it.
    """

    hidden: Tensor  # f32 [T, S, D]
    mixing: Tensor | None = None  # f32 [T, 1 + S, S]: post, then comb[source, destination]
    outputs: tuple[Tensor, ...] = ()  # f32 [T, parts, D], and perhaps a second, f32 [T, 1, D]


@dataclass(frozen=True)
class Recent:
    """Per-token values: this step's, and a ring of earlier ones for each slot."""

    fresh: Tensor  # [T, width]; rows may be strided
    ring: Tensor  # [slots, size, width]; position p is at p % size


@dataclass(frozen=True)
class PagedKV:
    """A layer's pool of compressed rows or indexer keys. `ops.kv_format` gives their bytes."""

    values: Tensor  # u8 [pages, rows a page, bytes]
    exponents: Tensor  # u8 [pages, rows a page, blocks]
    ratio: int  # tokens a row


@dataclass(frozen=True)
class Step:
    """Where each row of a step stands. The rows of a span are adjacent and in order.

    A padding row has position 0, which reads no state and completes no group, and the end
    `PADDING_END`, so distant that no ring keeps it.
    """

    tokens: Tensor  # i32 [T]
    places: Tensor  # i32 [T, 4]: position, slot, the span's start and its end
    page_table: Tensor  # i32 [slots, pages of a full context]
    reach: int  # no span ends past this; it sizes scratch and never bounds a loop
    watch: Callable[[Sequence[Recent]], None] | None = None  # is shown each layer's fresh values


@dataclass(frozen=True)
class SamplingBatch:
    """The sampling options of each row of logits."""

    integers: Tensor  # i32 [rows, 4]: top_k, position, the seed's low and high word
    floats: Tensor  # f32 [rows, 4]: temperature, top_p, min_p, unused
