"""The model's hyper-parameters and vocabulary, as read from its file."""

from dataclasses import dataclass, field, replace
from functools import cache
from typing import ClassVar, Final, Literal

Architecture = Literal["deepseek4", "deepseek41"]  # by their names in a GGUF
V4: Final = "deepseek4"
V41: Final = "deepseek41"

INDEXED_RATIO = 4
"""The compression ratio by which a V4 file marks layers with overlapping groups and an indexer."""


@dataclass(frozen=True, kw_only=True, order=True)
class AttentionSpec:
    """What one layer attends to besides its window, which also decides its KV cache's layout.

    Saved KV holds groups of layers in the sort order of their specs, so `ratio` must stay first.
    """

    ratio: int  # tokens per compressed KV entry; 0 means that the layer has only its window
    overlaps: bool  # an entry pools the group before its own too
    has_indexer: bool  # the layer chooses the top k entries that a token attends to
    has_compressor: bool  # the layer makes the entries, and does not read an earlier layer's

    @property
    def compresses(self) -> bool:
        """Whether the layer attends to compressed KV, whichever layer makes it."""
        return self.ratio > 0

    @property
    def groups_per_entry(self) -> int:
        """How many groups an entry pools, and so how many entries each token contributes to."""
        return 2 if self.overlaps else 1


@dataclass(frozen=True, kw_only=True)
class Sharing:
    """Which of V4.1's layers make compressed KV, and which choose among it, for those that follow.

    The last of `kv_sources` also picks *candidates*: the blocks of entries to which the later
    indexers are confined.
    """

    kv_sources: tuple[int, ...]  # each has an indexer too
    index_sources: tuple[int, ...]
    candidate_blocks: int
    block_entries: ClassVar[int] = 8


@dataclass(frozen=True)
class EngramTable:
    """The hash constants of the Engram table that is read before one layer."""

    layer: int
    multipliers: tuple[int, ...]  # one for each token of the longest n-gram, the newest first
    primes: tuple[int, ...]  # the rows of each column; a token reads one row from every column

    @property
    def rows(self) -> int:
        return sum(self.primes)


@dataclass(frozen=True, kw_only=True)
class Engram:
    """V4.1's tables of embeddings, which are looked up by hashes of the last few tokens."""

    tables: tuple[EngramTable, ...]
    row_values: int
    token_map: tuple[int, ...] = field(repr=False, hash=False)  # the class of each token id
    pad_class: int  # stands for the tokens before position 0


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """All that sets one layer apart from another. Only `Config.layer` derives it from the file."""

    attention: AttentionSpec
    # The layers, this one or earlier ones, that make its compressed KV, choose its top k, and pick
    # the candidates for that choice.
    kv_from: int | None
    top_k_from: int | None
    candidates_from: int | None
    starts_decoder: bool  # it makes the last compressed KV, and picks the candidates
    engram: EngramTable | None
    routing: Literal["hash", "top_k"]  # by a table of token ids, or by the best biased scores
    experts: int  # how many routed experts it has
    expert_limit: float  # the SwiGLU clamp of the routed experts
    shared_limit: float  # the SwiGLU clamp of the shared expert


@dataclass(frozen=True, kw_only=True)
class Config:
    """A model's hyper-parameters. `layer` describes one layer from those that vary by layer."""

    layers: int
    hidden_size: int
    vocab: int
    max_context: int
    norm_eps: float

    # Manifold-constrained hyper-connections (mHC)
    hc_mult: int  # the copies of the hidden state that a token carries
    sinkhorn_rounds: int
    hc_eps: float

    # Attention
    heads: int
    head_dim: int
    rope_dim: int
    q_rank: int
    out_rank: int
    out_groups: int
    window: int
    ratios: tuple[int, ...]  # tokens per compressed KV entry in each layer; 0 means window only
    index_heads: int
    index_dim: int
    index_top_k: int

    # RoPE. YaRN and the second base apply to layers that compress.
    rope_base: float
    compress_rope_base: float
    yarn_factor: float
    yarn_context: int
    yarn_beta_fast: float
    yarn_beta_slow: float

    # Mixture of experts (MoE)
    experts: int  # routed, in a layer that is not pruned; `LayerSpec.experts` is a layer's own
    kept_experts: tuple[int, ...] = ()  # in each layer of a pruned model; empty if none is pruned
    experts_used: int
    expert_size: int
    hash_layers: int  # the first layers route by token id
    route_scale: float
    expert_limits: tuple[float, ...]  # the SwiGLU clamp of each layer's routed experts
    shared_limits: tuple[float, ...]  # the SwiGLU clamp of each layer's shared expert

    # V4.1 only
    sharing: Sharing | None = None
    engram: Engram | None = None

    @property
    def architecture(self) -> Architecture:
        return V41 if self.sharing else V4

    @property
    def decoder(self) -> range:
        """V4.1's layers from the last that makes compressed KV on. It is empty in V4."""
        return range(self.sharing.kv_sources[-1] if self.sharing else self.layers, self.layers)

    @property
    def decoder_lead(self) -> int:
        """The tokens that the decoder must run on before a position, for its state to be exact."""
        return len(self.decoder) * self.window

    def layer(self, index: int) -> LayerSpec:
        """The description of the layer with this index."""
        ratio = self.ratios[index]
        kv_from, top_k_from, candidates_from = self._sources(index)
        tables = self.engram.tables if self.engram else ()
        return LayerSpec(
            attention=_attention_spec(ratio, top_k_from == index, kv_from == index),
            kv_from=kv_from,
            top_k_from=top_k_from,
            candidates_from=candidates_from,
            starts_decoder=index == self.decoder.start,
            engram=next((table for table in tables if table.layer == index), None),
            routing="hash" if index < self.hash_layers else "top_k",
            experts=self._experts_in(index),
            expert_limit=self.expert_limits[index],
            shared_limit=self.shared_limits[index],
        )

    def expert_counts(self, layers: range | None = None) -> list[int]:
        """The number of routed experts in each of these layers, or in each of the model's."""
        indices = range(self.layers) if layers is None else layers
        return [self._experts_in(index) for index in indices]

    def with_window_layers(self, count: int) -> "Config":
        """This model with `count` more layers that attend only to a window, as a drafter's do."""
        return replace(
            self,
            layers=self.layers + count,
            ratios=self.ratios + (0,) * count,
            hash_layers=min(self.hash_layers, self.layers),
            kept_experts=self.kept_experts + (self.experts,) * count if self.kept_experts else (),
            expert_limits=self.expert_limits + self.expert_limits[-1:] * count,
            shared_limits=self.shared_limits + self.shared_limits[-1:] * count,
        )

    def _sources(self, index: int) -> tuple[int | None, int | None, int | None]:
        """A layer's `kv_from`, `top_k_from` and `candidates_from`."""
        if not self.ratios[index]:
            return None, None, None
        if self.sharing is None:
            return index, index if self.ratios[index] == INDEXED_RATIO else None, None
        kv_from, top_k_from = (
            max(layer for layer in sources if layer <= index)
            for sources in (self.sharing.kv_sources, self.sharing.index_sources)
        )
        confined = kv_from == self.sharing.kv_sources[-1] and top_k_from > kv_from
        return kv_from, top_k_from, kv_from if confined else None

    def _experts_in(self, index: int) -> int:
        return self.kept_experts[index] if self.kept_experts else self.experts


@cache
def _attention_spec(ratio: int, has_indexer: bool, has_compressor: bool) -> AttentionSpec:
    return AttentionSpec(
        ratio=ratio,
        overlaps=ratio == INDEXED_RATIO,
        has_indexer=has_indexer,
        has_compressor=has_compressor,
    )


@dataclass(frozen=True)
class Vocabulary:
    """A byte-level BPE vocabulary."""

    tokens: tuple[str, ...] = field(repr=False)  # by id; ordinary ones in GPT-2's byte alphabet
    merges: tuple[str, ...] = field(repr=False)  # "left right", the earliest to apply first
    token_types: tuple[int, ...] = field(repr=False)  # 1 ordinary, 3 control, 4 user-defined
    bos: int
    eos: int
    chat_format: Architecture = V4  # the model whose way to spell a conversation applies
