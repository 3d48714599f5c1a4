"""The sizes of synthetic models, and the metadata that declares them."""

import itertools
import string
from collections.abc import Mapping
from dataclasses import dataclass

from finback.core.config import V4
from finback.weights.gguf.header import Value
from finback.weights.synth.mixes import Mix

SYNTHETIC = "(synthetic weights)"  # ends the name in every file's header


@dataclass(frozen=True)
class Preset:
    """The dimensions of a synthetic model. The defaults are DeepSeek V4 Flash's."""

    layers: int = 43
    hidden_size: int = 4096
    vocab: int = 129280
    heads: int = 64
    q_rank: int = 1024
    out_rank: int = 1024
    out_groups: int = 8
    experts: int = 256  # a power of two
    expert_size: int = 2048
    index_heads: int = 64
    index_top_k: int = 512

    @property
    def ratios(self) -> tuple[int, ...]:
        return tuple(0 if layer < 2 else 128 if layer % 2 else 4 for layer in range(self.layers))


PRESETS: Mapping[str, Preset] = {
    "flash": Preset(),
    "slice": Preset(layers=4, experts=16),
    "mini": Preset(
        layers=6,
        hidden_size=512,
        vocab=1024,
        heads=16,
        q_rank=256,
        out_rank=128,
        out_groups=4,
        experts=16,
        expert_size=256,
        index_heads=16,
        index_top_k=32,
    ),
}


def describe(preset: Preset, mix: Mix) -> dict[str, Value]:
    """All of a file's metadata, in the order in which it is written."""
    return {
        "general.architecture": V4,
        "general.type": "model",
        "general.name": f"DeepSeek V4 Flash {SYNTHETIC}",
        "general.file_type": mix.file_type,
        "general.quantization_version": 2,
        **{f"{V4}.{key}": value for key, value in _hyperparameters(preset).items()},
        **{f"tokenizer.ggml.{key}": value for key, value in tokenizer_keys(preset.vocab).items()},
    }


def _hyperparameters(preset: Preset) -> dict[str, Value]:
    return {
        "block_count": preset.layers,
        "context_length": 1048576,
        "embedding_length": preset.hidden_size,
        "vocab_size": preset.vocab,
        "attention.head_count": preset.heads,
        "attention.head_count_kv": 1,
        "attention.key_length": 512,
        "attention.value_length": 512,
        "attention.q_lora_rank": preset.q_rank,
        "attention.output_lora_rank": preset.out_rank,
        "attention.output_group_count": preset.out_groups,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "attention.sliding_window": 128,
        "attention.compress_ratios": (*preset.ratios, 0),  # one more for the absent MTP layer
        "attention.compress_rope_freq_base": 160000.0,
        "attention.indexer.head_count": preset.index_heads,
        "attention.indexer.key_length": 128,
        "attention.indexer.top_k": preset.index_top_k,
        "rope.dimension_count": 64,
        "rope.freq_base": 10000.0,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 16.0,
        "rope.scaling.original_context_length": 65536,
        "rope.scaling.yarn_beta_fast": 32.0,
        "rope.scaling.yarn_beta_slow": 1.0,
        "expert_count": preset.experts,
        "expert_used_count": 6,
        "expert_shared_count": 1,
        "expert_feed_forward_length": preset.expert_size,
        "expert_gating_func": 4,
        "expert_weights_scale": 1.5,
        "expert_weights_norm": True,
        "hash_layer_count": 3,
        "swiglu_clamp_exp": (10.0,) * preset.layers,
        "nextn_predict_layers": 1,
        "hyper_connection.count": 4,
        "hyper_connection.sinkhorn_iterations": 20,
        "hyper_connection.epsilon": 1e-6,
    }


def tokenizer_keys(size: int) -> dict[str, Value]:
    """Byte-level BPE: the markers, the 256 bytes, then ever longer lowercase words."""
    control = ["<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", "<｜▁pad▁｜>"]
    control += ["<｜User｜>", "<｜Assistant｜>"]
    markup = ["<think>", "</think>", "｜DSML｜"]
    byte_alphabet = map(chr, [*range(33, 127), *range(161, 173), *range(174, 324)])
    tokens = [*control, *markup, *byte_alphabet]
    letters = string.ascii_lowercase
    words = (
        "".join(word)
        for length in itertools.count(1)
        for word in itertools.product("Ġ" + letters, *[letters] * length)
    )
    merged = list(itertools.islice(words, size - len(tokens)))
    marker_types = (3,) * len(control) + (4,) * len(markup)
    return {
        "model": "gpt2",
        "pre": "joyai-llm",
        "tokens": (*tokens, *merged),
        "token_type": marker_types + (1,) * (size - len(marker_types)),
        "merges": tuple(f"{word[:-1]} {word[-1]}" for word in merged),
        "bos_token_id": 0,
        "eos_token_id": 1,
        "padding_token_id": 2,
        "add_bos_token": False,
        "add_eos_token": False,
    }
