"""The model's hyper-parameters, as read from its file."""

from dataclasses import dataclass

INDEXED_RATIO = 4
"""Layers of this compression ratio pool overlapping groups and choose rows with an indexer."""


@dataclass(frozen=True, kw_only=True)
class Config:
    layers: int
    width: int
    vocab: int
    max_context: int
    norm_eps: float

    # Hyper-connections
    streams: int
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
    expert_width: int
    hash_layers: int  # the first layers route by token id
    route_scale: float
    expert_limits: tuple[float, ...]  # the SwiGLU clamp of each layer's routed experts
    shared_limits: tuple[float, ...]  # and of its shared expert
