"""The weights, KV cache views and step data that ops take. Every backend shares these layouts.

Shapes use T for the tokens of a step, D for the hidden size and S for the mHC copies of the hidden
state (`hc_mult`).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from finback.weights.formats import Format

PADDING_END = 2**30  # see `Step`


@dataclass(frozen=True)
class Matrix:
    """A stack of weight matrices, in the file's byte order or a backend's own after `Ops.pack`."""

    format: Format
    shape: tuple[int, int, int]  # (count, out, in); count is 1, the groups or the experts
    data: Tensor  # u8 [count, bytes of one]; strided in an expert cache, which interleaves matrices


@dataclass(frozen=True)
class HyperConnection:
    """The mHC weights of one sub-layer, which mix the hidden state's copies into its input.

    They also give the post and comb weights that mix its output back in, except in the head.
    """

    fn: Tensor  # f16 or f32 [mixes, S * D]; mixes is S * (S + 2), or S for the head
    base: Tensor  # f32 [mixes]
    scale: Tensor  # f32 [3], or [1] for the head
    gain: Tensor  # f32 [D], of the norm that follows


@dataclass(frozen=True)
class Compressor:
    """The weights that pool each group of `ratio` tokens into one compressed KV entry or key.

    In a layer with an indexer the groups overlap, and the projections have twice `width` columns: a
    token gives its first half to the next group's entry, and its second half to its own.
    """

    ratio: int
    ape: Tensor  # f32 [ratio, columns]: a position embedding, added to the gates
    gain: Tensor  # f32 [width]

    @property
    def overlaps(self) -> bool:
        return self.ape.shape[1] != self.gain.shape[0]


@dataclass(frozen=True)
class NgramHash:
    """The constants by which the last few tokens choose rows of one Engram table."""

    token_map: Tensor  # i64 [vocab]: each token's class
    pad_class: int  # of the tokens before position 0
    multipliers: Tensor  # i64 [the longest n]: for the newest token first
    primes: Tensor  # i64 [columns]: each column's rows; those of 2-grams come first
    offsets: Tensor  # i64 [columns]: each column's first row


@dataclass(frozen=True)
class Router:
    """An MoE router's way to select experts. Exactly one of its two fields is set."""

    bias: Tensor | None  # f32 [experts]: select the top-k of score + bias
    table: Tensor | None  # i32 [vocab, used]: look the experts up by token id (hash routing)


@dataclass(frozen=True)
class Experts:
    """The SwiGLU weights of an MoE layer's routed experts, or of its shared expert."""

    gate: Matrix
    up: Matrix
    down: Matrix
    limit: float  # the SwiGLU clamp
    # When the matrices hold only some experts: i32 [experts + 1], each one's slot or -1, then -1.
    slots: Tensor | None = None

    @property
    def count(self) -> int:
        """The number of experts that a routing may name, whether or not a cache holds them."""
        return self.gate.shape[0] if self.slots is None else len(self.slots) - 1


@dataclass(frozen=True)
class Routing:
    """The experts that each token is routed to, and the weights of their outputs."""

    experts: Tensor  # i32 [T, used]
    weights: Tensor  # f32 [T, used]
    places: Tensor | None = None  # the step's, which tell its padding; None if there is none


@dataclass(frozen=True)
class Held:
    """Tells which of a step's expert outputs a rank of a tensor split has computed."""

    chosen: Tensor  # i32 [T, used]: `Routing.experts`
    experts: range  # those that the rank holds


@dataclass(frozen=True)
class Residual:
    """The mHC hidden states, with the last sub-layer's output still to be mixed in.

    It stands for `post ⊗ Σ outputs + combᵀ · hidden`. Deferring that lets the next sub-layer write
    and read the hidden states in one pass. An op that takes a residual may overwrite it.
    """

    hidden: Tensor  # f32 [T, S, D]
    mixing: Tensor | None = None  # f32 [T, 1 + S, S]: post, then comb[source, destination]
    # f32 [T, parts, D], or on a GPU bf16 or f16, and perhaps a second, f32 [T, 1, D]
    outputs: tuple[Tensor, ...] = ()
    # V4.1 only. f32 [T, S]: the weights that mix the next sub-layer's input, found by the last.
    pre: Tensor | None = None


@dataclass(frozen=True)
class Recent:
    """A sliding window of per-token values, such as the window KV or a compressor's inputs.

    It holds this step's values, and a ring buffer of earlier ones for each sequence's slot.
    """

    fresh: Tensor  # [T, width]; rows may be strided
    ring: Tensor  # [slots, size, width]; position p is at p % size


@dataclass(frozen=True)
class PagedKV:
    """A layer's paged pool of compressed KV entries or indexer keys; see `ops.kv_format`."""

    values: Tensor  # u8 [pages, entries a page, bytes]
    exponents: Tensor  # u8 [pages, entries a page, blocks]
    ratio: int  # tokens pooled into one entry


@dataclass
class Interleaving:
    """How a step that pauses between its layers lets other steps run in those pauses."""

    wanted: bool = False  # another step is waiting for the next pause
    possible: bool = True  # nothing of the next layer is under way in this pause

    def look_ahead(self) -> bool:
        """Whether a layer may begin work for the next one, which rules out the pause between."""
        self.possible = self.wanted
        return not self.wanted


@dataclass(frozen=True)
class Step:
    """The metadata of one forward pass: each token's place in its sequence, and the page table.

    The tokens of a span are adjacent and in order. A padding token has position 0, which reads
    nothing from the KV cache and completes no group, and the end `PADDING_END`, which is so distant
    that no ring keeps the token. At a ratio of 1, position 0 would complete a group and see its
    entry, so there ops must tell padding by its end.
    """

    tokens: Tensor  # i32 [T]: token ids
    places: Tensor  # i32 [T, 4]: position, slot, the span's start and its end
    page_table: Tensor  # i32 [slots, pages of a full context]
    reach: int  # no span ends past this; it sizes scratch and never bounds a loop
    # Called with each layer's new window KV and compressor inputs, so that snapshots can be taken.
    watch: Callable[[Sequence[Recent]], None] | None = None
    interleaving: Interleaving | None = None  # None if no other step can run before it ends
    skips_decoder: bool = False  # V4.1's pass ends once it has made the decoder's compressed KV


@dataclass(frozen=True)
class SamplingBatch:
    """The sampling options of each row of logits."""

    integers: Tensor  # i32 [rows, 4]: top_k, position, the seed's low and high word
    floats: Tensor  # f32 [rows, 4]: temperature, top_p, min_p, unused
