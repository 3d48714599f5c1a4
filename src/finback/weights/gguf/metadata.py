"""From a GGUF's keys to a `Config` and a `Vocabulary`.

A value that would change the arithmetic is either carried into the `Config` or refused by name.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeVar, cast

from finback.core.config import INDEXED_RATIO, Config, Vocabulary
from finback.core.errors import ModelFileError
from finback.weights.gguf.header import Scalar, Value

ARCHITECTURE = "deepseek4"
RATIOS = (0, INDEXED_RATIO, 128)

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

_Item = TypeVar("_Item", int, str)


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
    keys = Keys(metadata, f"{ARCHITECTURE}.", spellings or {})
    for key, value in _BUILT_IN.items():
        keys.allow_only(key, value)
    keys.allow_only("vocab_size", vocab)
    keys.allow_only("expert_group_count", 1, 0)  # both mean no grouping

    # `nextn_predict_layers` is not subtracted: files declare that block without counting it.
    layers = keys.integer("block_count")
    ratios = keys.array("attention.compress_ratios", int)[:layers]  # the rest are a drafter's
    if len(ratios) < layers or not set(ratios) <= set(RATIOS):
        raise keys.refusal("attention.compress_ratios", f"one of {RATIOS} for {layers} layers")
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
        hash_layers=keys.integer("hash_layer_count", least=0),
        route_scale=keys.positive("expert_weights_scale"),
        expert_limits=keys.positive_per_layer("swiglu_clamp_exp", layers),
        shared_limits=keys.positive_per_layer(shared_clamp, layers),
    )
    _check_attention(config, keys)
    return config


def _check_attention(config: Config, keys: "Keys") -> None:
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


def _is_positive(value: Value) -> bool:
    return isinstance(value, int | float) and 0 < value < math.inf


@dataclass(frozen=True)
class Keys:
    """Typed access to the keys under one prefix. Every refusal names the key and its value."""

    metadata: Mapping[str, Value]
    prefix: str
    spellings: Mapping[str, str] = field(default_factory=dict)

    def __contains__(self, key: str) -> bool:
        return self.prefix + key in self.metadata

    def __getitem__(self, key: str) -> Value:
        if key not in self:
            raise ModelFileError(f"the key {self._spelled(key)} is missing")
        return self.metadata[self.prefix + key]

    def refusal(self, key: str, needed: str) -> ModelFileError:
        return ModelFileError(
            f"{self._spelled(key)} is {self[key]!r:.80}, and finback needs {needed}"
        )

    def _spelled(self, key: str) -> str:
        return self.spellings.get(self.prefix + key, self.prefix + key)

    def allow_only(self, key: str, *allowed: Scalar) -> None:
        if key in self and self[key] not in allowed:
            raise self.refusal(key, " or ".join(map(repr, allowed)))

    def integer(self, key: str, *, least: int = 1, most: int = 2**31 - 1) -> int:
        value = self[key]
        if type(value) is not int or not least <= value <= most:
            raise self.refusal(key, f"an integer from {least} to {most:,}")
        return value

    def positive(self, key: str) -> float:
        if not _is_positive(self[key]):
            raise self.refusal(key, "a number above 0")
        return float(cast(float, self[key]))

    def positive_per_layer(self, key: str, layers: int) -> tuple[float, ...]:
        value = self[key]
        values = value[:layers] if isinstance(value, tuple) else (value,) * layers
        if len(values) < layers or not all(map(_is_positive, values)):
            raise self.refusal(key, f"a number above 0 for {layers} layers")
        return tuple(map(float, values))

    def array(self, key: str, kind: type[_Item]) -> tuple[_Item, ...]:
        value = self[key]
        # A GGUF array holds one type, so its first item speaks for all.
        if not isinstance(value, tuple) or (value and type(value[0]) is not kind):
            raise self.refusal(key, f"an array of {kind.__name__}")
        return cast(tuple[_Item, ...], value)
