"""A published model's tensors and types without its file, for planning before a download."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from finback.core.config import Config, Vocabulary
from finback.weights.checkpoint import Checkpoint
from finback.weights.formats import FP8, Q4_K, Q8_0
from finback.weights.gguf.metadata import read_config
from finback.weights.hub.cache import find_cached
from finback.weights.hub.catalog import MODELS, short_name
from finback.weights.hub.v41_listings import V41_FILES, v41_listing
from finback.weights.synth.mixes import MIXES, Mix, Rule
from finback.weights.synth.presets import PRESETS, describe
from finback.weights.synth.recipes import Recipe, recipes
from finback.weights.tensors import Extent, TensorInfo

_Q2, _CONVERTER = MIXES["q2"], MIXES["converter"]

_MIXES: Mapping[str, Mix] = {
    **MIXES,
    "q2-preview": _Q2,
    "q2-q4": replace(_Q2, rules=(Rule("_exps", Q4_K, range(37, 43)), *_Q2.rules)),
    "bartowski": _CONVERTER,
    "official": replace(  # the converter makes Q8_0 of DeepSeek's FP8, and keeps all else
        _CONVERTER,
        rules=tuple(replace(r, format=FP8) if r.format == Q8_0 else r for r in _CONVERTER.rules),
    ),
}


def yet_to_pull(model: str) -> str | None:
    """Return the name in `MODELS` that `model` spells, unless it is a path or has been pulled."""
    name = short_name(model)
    if name not in MODELS or os.path.lexists(model) or find_cached(MODELS[name].source):
        return None
    return name


def sketch(name: str) -> Checkpoint:
    """Return a checkpoint that can be planned but not loaded, for a name in `MODELS`."""
    config, listed = v41_listing(name) if name in V41_FILES else _v4_listing(name)
    path = Path(name)
    tensors = {
        each.name: TensorInfo(each.name, each.format, each.shape, (Extent(path, 0, each.nbytes),))
        for each in listed
    }
    vocabulary = Vocabulary((), (), (), bos=0, eos=1)
    return Checkpoint(path=path, name=name, config=config, vocabulary=vocabulary, tensors=tensors)


def _v4_listing(name: str) -> tuple[Config, list[Recipe]]:
    flash, mix = PRESETS["flash"], _MIXES[name]
    brief = replace(flash, vocab=PRESETS["mini"].vocab)  # spelling out all tokens takes a while
    config = replace(read_config(describe(brief, mix), brief.vocab), vocab=flash.vocab)
    return config, recipes(config, mix)
