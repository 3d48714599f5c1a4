"""From a GGUF's keys to a `Config` and a `Vocabulary`.

A value that would change the arithmetic is either carried into the `Config` or refused by name.
"""

from collections.abc import Mapping
from dataclasses import replace

from finback.core.config import INDEXED_RATIO, V4, V41, Config, Vocabulary
from finback.weights.gguf.header import Scalar, Value
from finback.weights.gguf.keys import Keys
from finback.weights.gguf.v41_metadata import read_engram, read_sharing

RATIOS = {V4: (0, INDEXED_RATIO, 128), V41: (0, 2, 1)}

# What DeepSeek's `config.json` calls each key.
CONFIG_NAMES: Mapping[str, str] = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "vocab_size": "vocab_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.output_lora_rank": "o_lora_rank",
    "attention.output_group_count": "o_groups",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.compress_ratios": "compress_ratios",
    "attention.compress_rope_freq_base": "compress_rope_theta",
    "attention.indexer.head_count": "index_n_heads",
    "attention.indexer.key_length": "index_head_dim",
    "attention.indexer.top_k": "index_topk",
    "rope.dimension_count": "qk_rope_head_dim",
    "rope.freq_base": "rope_theta",
    "expert_count": "n_routed_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_shared_count": "n_shared_experts",
    "expert_group_count": "n_group",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_weights_norm": "norm_topk_prob",
    "hash_layer_count": "num_hash_layers",
    "swiglu_clamp_exp": "swiglu_limit",
    "nextn_predict_layers": "num_nextn_predict_layers",
    "hyper_connection.count": "hc_mult",
    "hyper_connection.sinkhorn_iterations": "hc_sinkhorn_iters",
    "hyper_connection.epsilon": "hc_eps",
    "attention.kv_source_layers": "kv_source_layer_ids",
    "attention.indexer.source_layers": "index_source_layer_ids",
    "attention.indexer.candidate_source_layer": "candidate_source_layer_id",
    "attention.indexer.candidate_top_k_blocks": "candidate_topk_blocks",
    "attention.indexer.candidate_block_size": "candidate_block_size",
}

# Choices that the forward pass has built in. A file may leave them out, but not choose otherwise.
_BUILT_IN: Mapping[str, Scalar] = {
    "attention.head_count_kv": 1,
    "expert_shared_count": 1,
    "expert_gating_func": 4,  # sqrt(softplus)
    "expert_weights_norm": True,
    "leading_dense_block_count": 0,
    "rope.scaling.type": "yarn",
    "rope.scaling.attn_factor": 1.0,
    "rope.scaling.yarn_attn_factor": 1.0,
    "rope.scaling.yarn_log_multiplier": 0.0,
}

# No tensor's shape would show that these are absurd.
_MAX_ROUNDS, _MAX_KV_ENTRIES = 1000, 1 << 16


def read_vocabulary(metadata: Mapping[str, Value]) -> Vocabulary:
    keys = Keys(metadata, "tokenizer.ggml.")
    keys.allow_only("model", "gpt2")
    keys.allow_only("pre", "joyai-llm", "deepseek-v3")  # two names for one way to split text
    tokens, token_types = keys.array("tokens", str), keys.array("token_type", int)
    if len(token_types) != len(tokens):
        raise keys.refusal("token_type", f"one entry for each of the {len(tokens):,} tokens")
    return Vocabulary(
        tokens=tokens,
        merges=keys.array("merges", str),
        token_types=token_types,
        bos=keys.integer("bos_token_id", least=0, most=len(tokens) - 1),
        eos=keys.integer("eos_token_id", least=0, most=len(tokens) - 1),
    )


def read_config(
    metadata: Mapping[str, Value], vocab: int, spellings: Mapping[str, str] | None = None
) -> Config:
    """Build a `Config` from GGUF keys, and refuse values that finback does not implement.

    `spellings` maps a key to its name in the user's file, for error messages.
    """
    architecture = V41 if metadata.get("general.architecture") == V41 else V4
    keys = Keys(metadata, f"{architecture}.", spellings or {})
    for key, value in _BUILT_IN.items():
        keys.allow_only(key, value)
    keys.allow_only("vocab_size", vocab)
    keys.allow_only("expert_group_count", 1, 0)  # both mean no grouping

    # `nextn_predict_layers` is not subtracted: files declare that block without counting it.
    layers = keys.integer("block_count")
    ratios = keys.array("attention.compress_ratios", int)[:layers]  # the rest are a drafter's
    allowed = RATIOS[architecture]
    if len(ratios) < layers or not set(ratios) <= set(allowed):
        raise keys.refusal("attention.compress_ratios", f"one of {allowed} for {layers} layers")
    experts = keys.integer("expert_count")
    shared_clamp = "swiglu_clamp_shexp" if "swiglu_clamp_shexp" in keys else "swiglu_clamp_exp"

    config = Config(
        layers=layers,
        hidden_size=keys.integer("embedding_length"),
        vocab=vocab,
        max_context=keys.integer("context_length"),
        norm_eps=keys.positive("attention.layer_norm_rms_epsilon"),
        hc_mult=keys.integer("hyper_connection.count"),
        sinkhorn_rounds=keys.integer("hyper_connection.sinkhorn_iterations", most=_MAX_ROUNDS),
        hc_eps=keys.positive("hyper_connection.epsilon"),
        heads=keys.integer("attention.head_count"),
        head_dim=keys.integer("attention.key_length"),
        rope_dim=keys.integer("rope.dimension_count"),
        q_rank=keys.integer("attention.q_lora_rank"),
        out_rank=keys.integer("attention.output_lora_rank"),
        out_groups=keys.integer("attention.output_group_count"),
        window=keys.integer("attention.sliding_window", most=_MAX_KV_ENTRIES),
        ratios=ratios,
        index_heads=keys.integer("attention.indexer.head_count"),
        index_dim=keys.integer("attention.indexer.key_length"),
        index_top_k=keys.integer("attention.indexer.top_k", most=_MAX_KV_ENTRIES),
        rope_base=keys.positive("rope.freq_base"),
        compress_rope_base=keys.positive("attention.compress_rope_freq_base"),
        yarn_factor=keys.positive("rope.scaling.factor"),
        yarn_context=keys.integer("rope.scaling.original_context_length"),
        yarn_beta_fast=keys.positive("rope.scaling.yarn_beta_fast"),
        yarn_beta_slow=keys.positive("rope.scaling.yarn_beta_slow"),
        experts=experts,
        experts_used=keys.integer("expert_used_count", most=experts),
        expert_size=keys.integer("expert_feed_forward_length"),
        hash_layers=keys.integer("hash_layer_count", least=0) if architecture == V4 else 0,
        route_scale=keys.positive("expert_weights_scale"),
        expert_limits=keys.positive_per_layer("swiglu_clamp_exp", layers),
        shared_limits=keys.positive_per_layer(shared_clamp, layers),
    )
    _check_attention(config, keys)
    if architecture == V4:
        return config
    keys.allow_only("hash_layer_count", 0)
    for key in ("attention.key_length", "attention.indexer.key_length"):
        if keys.integer(key) % 128:  # entries and keys cross a cut as whole 32-bit words
            raise keys.refusal(key, "a multiple of 128")
    sharing, engram = read_sharing(keys, ratios), read_engram(keys, layers, vocab)
    return replace(config, sharing=sharing, engram=engram)


def _check_attention(config: Config, keys: Keys) -> None:
    keys.allow_only("attention.value_length", config.head_dim)  # a KV entry is key and value
    if config.heads % config.out_groups:
        raise keys.refusal("attention.output_group_count", f"a divisor of {config.heads} heads")
    if config.compress_rope_base <= 1:  # YaRN divides by its logarithm
        raise keys.refusal("attention.compress_rope_freq_base", "a number above 1")
    if config.rope_dim % 2 or config.rope_dim > min(config.head_dim, config.index_dim):
        raise keys.refusal("rope.dimension_count", "an even number within a head's length")
    if (config.head_dim - config.rope_dim) % 64:
        raise keys.refusal("attention.key_length", "whole FP8 blocks of 64 before the rotary part")
    if config.index_dim < 32 or config.index_dim.bit_count() != 1:
        raise keys.refusal("attention.indexer.key_length", "a power of two, 32 or more")
