"""The `reap.*` keys of a GGUF that REAP has pruned, which say how many experts each layer kept.

In the compact layout, a layer's router, bias, hash table and stacks know only its kept experts,
numbered from 0. The padded layout has an ordinary file's shapes.
"""

from collections.abc import Mapping
from dataclasses import replace

from finback.core.config import Config
from finback.weights.gguf.header import Value
from finback.weights.gguf.keys import Keys

KEEP_COUNT = "reap.layer.keep_count"

_COMPACT, _PADDED = "ds4-compact-v1", "ds4-padded-v1"
_POLICIES = {0, 1, 2}  # untouched, a hash layer kept whole, and pruned; 3 turns a layer's MoE off


def with_kept_experts(config: Config, metadata: Mapping[str, Value]) -> Config:
    """Return `config` with each layer's number of experts, if the keys say that any were pruned."""
    keys = Keys(metadata, "reap.")
    keys.allow_only("enabled", True, False)
    if not metadata.get("reap.enabled"):
        return config
    keys.allow_only("layout", _COMPACT, _PADDED)
    if "layer.policy" in keys and not set(keys.array("layer.policy", int)) <= _POLICIES:
        raise keys.refusal("layer.policy", "0, 1 or 2 for each layer, so that it has a MoE")
    if metadata.get("reap.layout") == _PADDED or KEEP_COUNT not in metadata:
        return config
    kept = keys.array("layer.keep_count", int)[: config.layers]  # the rest are a drafter's
    least, most = config.experts_used, config.experts
    if len(kept) < config.layers or not all(least <= count <= most for count in kept):
        raise keys.refusal(
            "layer.keep_count", f"from {least} to {most} experts for {config.layers} layers"
        )
    return replace(config, kept_experts=kept) if min(kept) < most else config
