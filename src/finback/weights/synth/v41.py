"""Synthetic V4.1 models: their sizes, and their metadata and tensors in antirez's layout."""

import itertools
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from finback.core.config import V41, Config
from finback.weights.engram import multipliers, primes_from, token_classes
from finback.weights.formats import F32, FP8_ROW
from finback.weights.gguf.header import Value, Written
from finback.weights.gguf.metadata import read_config
from finback.weights.gguf.v41_antirez import ROW_ENCODING, translate_keys
from finback.weights.schema import ENGRAM_TABLE, layer_prefix
from finback.weights.synth.mixes import Mix, Rule
from finback.weights.synth.presets import SYNTHETIC, tokenizer_keys
from finback.weights.synth.recipes import Recipe, recipes

ALIGNMENT = 16384

_NGRAM, _PAD_TOKEN = 4, 2
_LAYER_ORDER = """
    hc_attn_fn hc_attn_base hc_attn_scale attn_norm hc_ffn_fn hc_ffn_base hc_ffn_scale ffn_norm
    attn_sinks attn_q_a attn_q_b attn_q_a_norm attn_kv attn_kv_a_norm attn_output_a attn_output_b
    attn_compressor_kv attn_compressor_norm indexer.attn_k indexer.k_norm attn_compressor_gate
    indexer.attn_q_b indexer.proj ffn_gate_inp exp_probs_b exp_probs_b_vl
    ffn_gate_shexp ffn_gate_exps ffn_up_shexp ffn_up_exps ffn_down_shexp ffn_down_exps
    engram_q_norm engram_k_norm engram_kv
"""


@dataclass(frozen=True)
class V41Preset:
    """The dimensions of a synthetic V4.1. The defaults are DeepSeek V4.1 Flash's."""

    ratios: tuple[int, ...] = (0,) * 2 + (2,) * 18 + (1,) * 20
    kv_sources: tuple[int, ...] = (2, 8, 14, 20)
    index_sources: tuple[int, ...] = (2, 8, 14, 20, 24, 28, 32, 36)
    engram_layers: tuple[int, ...] = (1, 14)
    hidden_size: int = 5120
    vocab: int = 129280
    heads: int = 64
    q_rank: int = 1280
    out_rank: int = 1024
    out_groups: int = 8
    experts: int = 384
    expert_size: int = 2304
    index_heads: int = 32
    index_top_k: int = 512
    candidate_blocks: int = 2048
    engram_heads: int = 8
    buckets: int = 16_000_000  # each Engram column has a prime number of rows, from here up


V41_PRESETS: Mapping[str, V41Preset] = {
    "v41-flash": V41Preset(),
    "v41-slice": V41Preset(
        ratios=(0, 2, 1, 1, 1),
        kv_sources=(1, 2),
        index_sources=(1, 2, 3),
        engram_layers=(1,),
        experts=24,
        buckets=4000,
    ),
    "v41-mini": V41Preset(
        ratios=(0, 0, 2, 2, 2, 2, 1, 1, 1, 1),
        kv_sources=(2, 4, 6),
        index_sources=(2, 4, 6, 8),
        engram_layers=(1, 4),
        hidden_size=256,
        vocab=1024,
        heads=4,
        q_rank=128,
        out_rank=128,
        out_groups=2,
        experts=12,
        expert_size=256,
        index_heads=16,
        index_top_k=32,
        candidate_blocks=12,
        engram_heads=2,
        buckets=100,
    ),
}


def describe_v41(preset: V41Preset) -> dict[str, Written]:
    """All of a file's metadata, in the order in which it is written."""
    tokenizer = _tokenizer(preset.vocab)
    model = _model_keys(preset, token_classes(tokenizer["tokens"]))
    return {
        "general.architecture": V41,
        "general.name": f"DeepSeek V4.1 Flash {SYNTHETIC}",
        "general.alignment": ALIGNMENT,
        **{f"{V41}.{key}": value for key, value in model.items()},
        **{f"tokenizer.ggml.{key}": value for key, value in tokenizer.items()},
    }


def v41_config(metadata: Mapping[str, Written], vocab: int) -> Config:
    """The hyper-parameters that `describe_v41` has declared."""
    as_read: dict[str, Value] = {
        key: tuple(value.tolist()) if isinstance(value, np.ndarray) else value
        for key, value in metadata.items()
    }
    keys, _ = translate_keys(as_read)
    return read_config(keys, vocab)


def v41_recipes(config: Config, mix: Mix, router_skew: float = 0.0) -> list[Recipe]:
    """Every tensor of the file, in its order: both ends, then the layers, then the tables."""
    assert config.engram is not None
    mix = replace(mix, rules=(Rule("ffn_gate_inp", F32), *mix.rules))
    stored = [each for recipe in recipes(config, mix, router_skew) for each in _as_stored(recipe)]
    roles = _LAYER_ORDER.split()

    def place(recipe: Recipe) -> tuple[int, int]:
        _, *in_layer, _ = recipe.name.split(".")
        return (int(in_layer[0]), roles.index(".".join(in_layer[1:]))) if in_layer else (-1, 0)

    tables = [
        Recipe(layer_prefix(each.layer) + ENGRAM_TABLE, (each.rows, FP8_ROW.block_values), FP8_ROW)
        for each in config.engram.tables
    ]
    return sorted(stored, key=place) + tables


def _as_stored(recipe: Recipe) -> Iterator[Recipe]:
    if "engram_gate" in recipe.name:
        # They are bf16 values, as DeepSeek's are, so that their product is exact.
        for factor in ("q_norm", "k_norm"):
            yield replace(recipe, name=recipe.name.replace("gate", factor), as_bf16=True)
        return
    yield recipe
    if "exp_probs_b" in recipe.name:  # the bias for images, which text never uses
        yield replace(recipe, name=recipe.name.replace("_b.", "_b_vl."), skew=0.0)


def _tokenizer(size: int) -> dict[str, Any]:
    """V4's synthetic vocabulary, whose last word gives way to the system marker."""
    old: dict[str, Any] = tokenizer_keys(size)
    del old["padding_token_id"]
    return (
        old
        | {
            "tokens": (*old["tokens"][:-1], "<｜System｜>"),
            "token_type": (3,) * 3
            + (1,) * (size - 3),  # in the real file too, markers are ordinary
            "merges": old["merges"][:-1],
            "add_bos_token": True,
        }
    )


def _primes(preset: V41Preset) -> list[list[int]]:
    """The rows of each column of each table."""
    primes, columns = primes_from(preset.buckets), (_NGRAM - 1) * preset.engram_heads
    return [list(itertools.islice(primes, columns)) for _ in preset.engram_layers]


def _model_keys(preset: V41Preset, token_map: list[int]) -> dict[str, Written]:
    classes, primes, sizes = max(token_map) + 1, _primes(preset), _sizes(preset)
    rows = [sum(table) for table in primes]
    yarn = {
        "factor": 16,
        "beta_fast": 32,
        "beta_slow": 1,
        "original_max_position_embeddings": 65536,
    }
    text_config = sizes | {
        "compress_ratios": (*preset.ratios, 0, 0, 0),  # three more for the absent drafter
        "rope_scaling": {"rope_type": "yarn", **yarn},
        "engram_layer_ids": preset.engram_layers,
        "engram_num_embeddings": rows,
        "engram_max_ngram_size": _NGRAM,
        "engram_vocab_size": preset.buckets,
        "engram_n_heads": preset.engram_heads,
        "engram_head_dim": FP8_ROW.block_values,
        "engram_pad_token_id": _PAD_TOKEN,
        "engram_compressed_vocab_size": classes,
    }
    config = {"model_type": "deepseek_v41", "text_config": text_config}
    factors = [multipliers(layer, classes, _NGRAM) for layer in preset.engram_layers]
    return {
        "config": json.dumps(config, sort_keys=True, separators=(",", ":")),
        "engram.encoding": ROW_ENCODING,
        "engram.layer_ids": np.array(preset.engram_layers, np.uint32),
        "engram.rows": np.array(rows, np.uint32),
        "engram.compressed_vocab_size": classes,
        "engram.pad_id": token_map[_PAD_TOKEN],
        "engram.token_map": np.array(token_map, np.uint32),
        "engram.primes": np.array(primes, np.uint32).ravel(),
        "engram.multipliers": np.array(factors, np.uint64).ravel(),
        **{
            key: np.array(value, np.uint32) if isinstance(value, tuple) else value
            for key, value in sizes.items()
        },
        **{f"rope_scaling.{key}": float(value) for key, value in yarn.items()},
    }


def _sizes(preset: V41Preset) -> dict[str, Any]:
    """The settings of DeepSeek's `config.json` that the file repeats as keys."""
    return {
        "vocab_size": preset.vocab,
        "hidden_size": preset.hidden_size,
        "moe_intermediate_size": preset.expert_size,
        "num_hidden_layers": len(preset.ratios),
        "num_attention_heads": preset.heads,
        "num_key_value_heads": 1,
        "head_dim": 512,
        "qk_rope_head_dim": 64,
        "q_lora_rank": preset.q_rank,
        "o_lora_rank": preset.out_rank,
        "o_groups": preset.out_groups,
        "n_routed_experts": preset.experts,
        "n_shared_experts": 1,
        "num_experts_per_tok": 6,
        "max_position_embeddings": 1048576,
        "sliding_window": 128,
        "index_n_heads": preset.index_heads,
        "index_head_dim": 128,
        "index_topk": preset.index_top_k,
        "candidate_source_layer_id": preset.kv_sources[-1],
        "candidate_topk_blocks": preset.candidate_blocks,
        "candidate_block_size": 8,
        "hc_mult": 4,
        "hc_sinkhorn_iters": 20,
        "rope_theta": 10000,
        "compress_rope_theta": 160000,
        "rms_norm_eps": 1e-20,
        "hc_eps": 1e-6,
        "swiglu_limit": 10.0,
        "routed_scaling_factor": 1.5,
        "scoring_func": "sqrtsoftplus",
        "hidden_act": "silu",
        "topk_method": "noaux_tc",
        "norm_topk_prob": True,
        "compress_ratios": preset.ratios,
        "kv_source_layer_ids": preset.kv_sources,
        "index_source_layer_ids": preset.index_sources,
    }
