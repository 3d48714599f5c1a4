"""Which format each matrix of a synthetic model has, after the published files."""

import re
from collections.abc import Container, Mapping
from dataclasses import dataclass

from finback.weights import formats
from finback.weights.formats import Format

_FLASH_LAYERS = range(43)
_FINEST_LAYER = 26  # unsloth gives it more bits than any other


@dataclass(frozen=True)
class Rule:
    """Gives a format to the matrices of some layers whose names match a pattern."""

    pattern: str  # searched for in a tensor's name
    format: Format
    layers: Container[int] = _FLASH_LAYERS  # by Flash's numbers


@dataclass(frozen=True)
class Mix:
    """A quantisation mix: the rules that give each matrix of a model its format."""

    file_type: int  # llama.cpp's label for the whole file
    rules: tuple[Rule, ...]  # the first that matches holds

    def format_of(self, name: str, layers: int) -> Format:
        """Return the format of the matrix `name` in a model of `layers` layers."""
        layer = _flash_layer(int(name.split(".")[1]), layers) if name.startswith("blk.") else 0
        return next(
            rule.format
            for rule in self.rules
            if layer in rule.layers and re.search(rule.pattern, name)
        )


def _flash_layer(layer: int, layers: int) -> int:
    """Return the layer of Flash that `layer` stands for, so that a short model has each kind."""
    stride = _FLASH_LAYERS[-1] / max(layers - 1, 1)
    return _FINEST_LAYER if layer == round(_FINEST_LAYER / stride) else round(layer * stride)


_EXPERTS, _GATE_AND_UP, _DOWN = "_exps", "(gate|up)_exps", "down_exps"
_ENDS, _ROUTER = r"^(token_embd|output)\.", "ffn_gate_inp"
_POOLING, _MIXING = "compressor_(kv|gate)", r"_(fn|ape)\."

_ANTIREZ = (
    Rule(f"token_embd|indexer|engram_kv|{_POOLING}|{_MIXING}|{_ROUTER}", formats.F16),
    Rule("", formats.Q8_0),
)
_CONVERTER = (
    Rule(_EXPERTS, formats.MXFP4),
    Rule(f"{_ENDS}|{_POOLING}|{_ROUTER}|indexer.proj", formats.BF16),
    Rule(_MIXING, formats.F32),
    Rule("", formats.Q8_0),
)
_UNSLOTH = (
    Rule(_DOWN, formats.MXFP4, (_FINEST_LAYER, 42)),
    Rule(_DOWN, formats.IQ3_XXS),
    Rule(_POOLING, formats.Q8_0),
    Rule("indexer.proj", formats.F32),
    *_CONVERTER,
)
_UD_IQ2_XXS = (
    Rule(_GATE_AND_UP, formats.IQ2_S, (_FINEST_LAYER,)),
    Rule(_GATE_AND_UP, formats.IQ2_XXS),
    Rule(_ENDS, formats.Q4_K),
    Rule("down_shexp", formats.Q8_0, (_FINEST_LAYER,)),
    Rule("down_shexp", formats.Q6_K),
    Rule(r"_shexp|attn_q_a\.", formats.Q6_K, (_FINEST_LAYER,)),
    Rule(r"_shexp|attn_q_a\.", formats.Q5_K),
    *_UNSLOTH,
)
_UD_IQ3_XXS = (
    Rule(_GATE_AND_UP, formats.IQ3_S, (_FINEST_LAYER,)),
    Rule(_GATE_AND_UP, formats.IQ3_XXS, range(17)),
    Rule(_GATE_AND_UP, formats.IQ2_XS),
    Rule(r"_shexp|attn_q_a\.", formats.Q8_0, (_FINEST_LAYER,)),
    Rule(rf"{_ENDS}|_shexp|attn_q_a\.", formats.Q6_K),
    *_UNSLOTH,
)
# Like a home-made file: llama-quantize spares no matrix but the router.
_Q3_K = (Rule(_ROUTER, formats.BF16), Rule(r"^output\.", formats.Q6_K), Rule("", formats.Q3_K))
# Made up, since no listing of a 1-bit V4 is known. It has each type that such files add.
_IQ1 = (
    Rule(_GATE_AND_UP, formats.IQ1_S),
    Rule(_DOWN, formats.IQ1_M),
    Rule("_shexp", formats.IQ4_NL),
    *_CONVERTER,
)

MIXES: Mapping[str, Mix] = {
    "q2": Mix(19, (Rule(_GATE_AND_UP, formats.IQ2_XXS), Rule(_DOWN, formats.Q2_K), *_ANTIREZ)),
    "q4": Mix(15, (Rule(_EXPERTS, formats.Q4_K), *_ANTIREZ)),
    "mxfp4": Mix(38, (Rule(_EXPERTS, formats.MXFP4), *_ANTIREZ)),
    "converter": Mix(38, _CONVERTER),
    "ud-iq2-xxs": Mix(19, _UD_IQ2_XXS),
    "ud-iq3-xxs": Mix(23, _UD_IQ3_XXS),
    "q3-k": Mix(11, _Q3_K),
    "iq1": Mix(24, _IQ1),
}
