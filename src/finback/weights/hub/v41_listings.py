"""The tensors and types of V4.1's published files, as far as they are known without the files.

antirez's and DeepSeek's are known. Of the others, only the size and the tables' type are, and the
dense types of one. Their routed experts get the two types, next in size, that give that size.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache

from finback.core.config import Config
from finback.weights import formats
from finback.weights.formats import Format
from finback.weights.hub.catalog import MODELS
from finback.weights.schema import engram_tables
from finback.weights.synth.mixes import MIXES, Mix, Rule
from finback.weights.synth.recipes import Recipe, recipes
from finback.weights.synth.v41 import V41_PRESETS, describe_v41, v41_config

_EXPERTS = "_exps"
_EXPERT_TYPES = (  # by size
    *(formats.IQ1_S, formats.IQ1_M, formats.IQ2_XXS, formats.IQ2_XS, formats.IQ2_S),
    *(formats.IQ3_XXS, formats.IQ3_S),
)
_ROUTER_IN_F32 = Rule("ffn_gate_inp", formats.F32)
_OFFICIAL = (
    Rule(_EXPERTS, formats.MXFP4),
    Rule("_fn", formats.F32),
    Rule(r"^token_embd|^output|compressor|ffn_gate_inp|indexer\.(attn_k|proj)", formats.BF16),
    Rule("", formats.FP8_32),
)
_LLAMA_CPP = (
    Rule(_EXPERTS, _EXPERT_TYPES[0]),  # until they are fitted to the file's size
    Rule("_fn", formats.F32),
    Rule("compressor|ffn_gate_inp|indexer", formats.BF16),
    Rule(r"attn_(q_a|kv)\.", formats.Q8_0),
    Rule("", formats.Q5_K),
)

# Each name's types, and the type of its tables.
V41_FILES: Mapping[str, tuple[tuple[Rule, ...], Format]] = {
    "v41-q2": ((_ROUTER_IN_F32, *MIXES["q2"].rules), formats.FP8_ROW),
    "v41-mxfp4": ((_ROUTER_IN_F32, *MIXES["mxfp4"].rules), formats.FP8_ROW),
    "v41-official": (_OFFICIAL, formats.FP8_ROW),
    "v41-gsq-iq1-m": (_LLAMA_CPP, formats.IQ4_NL),
    "v41-gsq-iq2-xxs": (_LLAMA_CPP, formats.IQ4_NL),
    "v41-gsq-iq2-xs": (_LLAMA_CPP, formats.IQ4_NL),
    "v41-ud-iq1-s": (_LLAMA_CPP, formats.IQ4_NL),
    "v41-ud-iq1-m": (_LLAMA_CPP, formats.IQ4_NL),
    "v41-ud-iq2-xxs": (_LLAMA_CPP, formats.Q5_K),
    "v41-ud-q2-k-xl": (_LLAMA_CPP, formats.Q5_K),
    "v41-ud-iq3-xxs": (_LLAMA_CPP, formats.Q6_K),
}


def v41_listing(name: str) -> tuple[Config, list[Recipe]]:
    """Return the hyper-parameters and the tensors of a name in `V41_FILES`."""
    config, (rules, table_type) = _flash(), V41_FILES[name]
    tables = engram_tables(config, range(config.layers))
    listed = recipes(config, Mix(0, rules))
    listed += [Recipe(table.name, table.shape, table_type) for table in tables]
    return config, _fitted(listed, MODELS[name].nbytes) if rules is _LLAMA_CPP else listed


@cache
def _flash() -> Config:
    flash = V41_PRESETS["v41-flash"]
    brief = replace(flash, vocab=V41_PRESETS["v41-mini"].vocab)  # all tokens would take a while
    return replace(v41_config(describe_v41(brief), brief.vocab), vocab=flash.vocab)


def _fitted(listed: list[Recipe], nbytes: int) -> list[Recipe]:
    """Raise the type of one stack of experts after another, for as long as the file has room."""
    fitted, room = list(listed), nbytes - sum(each.nbytes for each in listed)
    for larger in _EXPERT_TYPES[1:]:
        for index, each in enumerate(fitted):
            if _EXPERTS in each.name:
                room -= larger.nbytes(each.shape) - each.nbytes
                if room < 0:
                    return fitted
                fitted[index] = replace(each, format=larger)
    return fitted
