"""Drafters with seeded random weights, in the layouts and formats of antirez's files."""

import math
import os
from collections.abc import Mapping
from dataclasses import replace

from finback.core.config import V4, V41, Config
from finback.core.errors import OptionError
from finback.core.progress import Progress, no_progress
from finback.weights.drafters.names import (
    DSPARK_ARCHITECTURE,
    MTP_ARCHITECTURE,
    V41_DSPARK_ARCHITECTURE,
    antirez_name,
)
from finback.weights.drafters.schema import Design, drafter_tensors, with_blocks
from finback.weights.formats import F32, Q8_0
from finback.weights.gguf.header import Value
from finback.weights.gguf.metadata import read_config
from finback.weights.schema import TensorSpec
from finback.weights.synth.mixes import MIXES, Mix, Rule
from finback.weights.synth.presets import SYNTHETIC, Preset, describe
from finback.weights.synth.recipes import Recipe, recipes
from finback.weights.synth.v41 import V41Preset, describe_v41, v41_config
from finback.weights.synth.writer import choose, choose_preset, write_recipes

_MIXES: Mapping[str, Mix] = {
    "dspark": replace(MIXES["q2"], rules=(Rule("ffn_gate_inp", Q8_0), *MIXES["q2"].rules)),
    "mtp": replace(MIXES["q4"], rules=(Rule(r"ffn_gate_inp|_fn\.", F32), *MIXES["q4"].rules)),
}
_NOISE_FROM_END = 481  # as in the real vocabulary


def write_synthetic_drafter(
    path: str | os.PathLike[str],
    preset: str | Preset | V41Preset,
    kind: str,
    seed: int = 0,
    progress: Progress = no_progress,
) -> None:
    """Write a drafter that fits the preset's model, replacing any file at `path`."""
    if isinstance(preset, str):
        preset = choose_preset(preset)
    mix = choose("drafter", kind, _MIXES)
    if isinstance(preset, Preset):
        main = read_config(describe(preset, mix), preset.vocab)
    elif kind == "dspark":  # as in the real one, a third of the experts, and half as many in use
        main = v41_config(describe_v41(preset), preset.vocab)
        main = replace(main, experts=max(main.experts // 3, 3), experts_used=3)
    else:
        raise OptionError("DeepSeek V4.1 has no MTP block. Ask for a dspark drafter.")
    design = _design(kind, main)
    config = with_blocks(main, design)
    ordinary = {recipe.name: recipe for recipe in recipes(config, mix)}
    tensors = [
        replace(ordinary.get(spec.name) or _extra(spec), name=antirez_name(spec.name, design))
        for spec in drafter_tensors(config, design)
    ]
    write_recipes(path, _metadata(design, config), tensors, config.experts, seed, progress)


def _design(kind: str, main: Config) -> Design:
    if kind == "mtp":
        return Design(kind="mtp", layers=range(main.layers, main.layers + 1))
    return Design(
        kind="dspark",
        layers=range(main.layers, main.layers + 3),
        block_size=5,
        noise_token=(main.vocab - _NOISE_FROM_END) % main.vocab,
        taps=tuple(range(main.layers)[-3:]),
        markov_rank=256,
    )


def _extra(spec: TensorSpec) -> Recipe:
    if len(spec.shape) == 1:
        return Recipe(spec.name, spec.shape, F32, std=0.2, mean=1.0)
    # A loud table, or the noise tokens would all draft the same token.
    std = 3.0 if spec.name == "markov_w1.weight" else 1 / math.sqrt(spec.shape[-1])
    return Recipe(spec.name, spec.shape, Q8_0, std)


def _metadata(design: Design, config: Config) -> dict[str, Value]:
    if design.kind == "mtp":
        return {
            "general.architecture": MTP_ARCHITECTURE,
            "general.name": f"DeepSeek V4 Flash MTP {SYNTHETIC}",
            f"{V4}.expert_count": config.experts,
            f"{V4}.mtp_layer_count": 1,
            f"{V4}.nextn_predict_layers": 1,
        }
    keys: dict[str, Value] = {
        "general.architecture": DSPARK_ARCHITECTURE,
        "general.name": f"DeepSeek V4 Flash DSpark {SYNTHETIC}",
        "dspark.block_size": design.block_size,
        "dspark.markov_rank": design.markov_rank,
        "dspark.noise_token_id": design.noise_token,
        "dspark.target_layer_ids": design.taps,
        "dspark.stage_count": len(design.layers),
        "dspark.n_layers": len(design.layers),
    }
    if config.architecture == V41:
        keys |= {
            "general.architecture": V41_DSPARK_ARCHITECTURE,
            "general.name": f"DeepSeek V4.1 Flash DSpark {SYNTHETIC}",
            "dspark.n_routed_experts": config.experts,
            "dspark.num_experts_per_tok": config.experts_used,
        }
    return keys
