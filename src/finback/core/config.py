"""The model's hyper-parameters and vocabulary, as read from its file."""

from dataclasses import dataclass, field, replace

INDEXED_RATIO = 4
"""Layers of this compression ratio pool overlapping groups and choose rows with an indexer."""


@dataclass(frozen=True, kw_only=True)
class Config:
    layers: int
    hidden_size: int
    vocab: int
    max_context: int
    norm_eps: float

    # Hyper-connections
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
    ratios: tuple[int, ...]  # tokens per compressed row in each layer; 0 means window only
    index_heads: int
    index_dim: int
    index_top_k: int

    # Rotary embedding. YaRN and the second base apply to layers that compress.
    rope_base: float
    compress_rope_base: float
    yarn_factor: float
    yarn_context: int
    yarn_beta_fast: float
    yarn_beta_slow: float

    # Experts
    experts: int
    experts_used: int
    expert_size: int
    hash_layers: int  # the first layers route by token id
    route_scale: float
    expert_limits: tuple[float, ...]  # the SwiGLU clamp of each layer's routed experts
    shared_limits: tuple[float, ...]  # and of its shared expert

    def with_window_layers(self, count: int) -> "Config":
        """This model with `count` more layers that attend only to a window, as a drafter's do."""
        return replace(
            self,
            layers=self.layers + count,
            ratios=self.ratios + (0,) * count,
            hash_layers=min(self.hash_layers, self.layers),
            expert_limits=self.expert_limits + self.expert_limits[-1:] * count,
            shared_limits=self.shared_limits + self.shared_limits[-1:] * count,
        )


@dataclass(frozen=True)
class Vocabulary:
    """A byte-level BPE vocabulary."""

    tokens: tuple[str, ...] = field(repr=False)  # by id; ordinary ones in GPT-2's byte alphabet
    merges: tuple[str, ...] = field(repr=False)  # "left right", the earliest to apply first
    token_types: tuple[int, ...] = field(repr=False)  # 1 ordinary, 3 control, 4 user-defined
    bos: int
    eos: int
