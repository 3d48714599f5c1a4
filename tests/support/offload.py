"""Hybrid stages without a GPU, on models small enough for Triton's interpreter."""

import gc
from contextlib import contextmanager

from finback.core.progress import no_progress
from finback.ops.triton import residency
from finback.stage import footprint
from finback.stage.offload import arena, cache, layer
from finback.stage.offload.loans import Loans
from finback.stage.runner import model_runner
from finback.weights.formats import F16
from finback.weights.gguf.metadata import ARCHITECTURE, read_config
from finback.weights.synth.mixes import Mix, Rule
from finback.weights.synth.presets import Preset, describe
from finback.weights.synth.recipes import recipes
from finback.weights.synth.writer import write_recipes
from support import interpreter


def write_tiny(path, layers, experts, used=1):
    """A model as small as the kernels take. Layer 0 routes by token id, and the rest by score."""
    preset = Preset(
        layers=layers, hidden_size=128, vocab=288, heads=1, q_rank=128, out_rank=128, out_groups=1,
        experts=experts, expert_size=128,
    )  # fmt: skip
    mix = Mix(1, (Rule("", F16),))
    metadata = describe(preset, mix)
    metadata[f"{ARCHITECTURE}.expert_used_count"] = used
    metadata[f"{ARCHITECTURE}.hash_layer_count"] = 1
    tensors = recipes(read_config(metadata, preset.vocab), mix)
    write_recipes(path, metadata, tensors, experts, 0, no_progress)
    return path


@contextmanager
def tiny_steps(monkeypatch, *, large):
    """Only one token is then a small step, so many are a large one, and all scratch is borrowed."""

    def take_back_after_collecting(loans, take_back=Loans.take_back):
        if loans.outstanding:
            gc.collect()  # the interpreter leaves a kernel's arguments in reference cycles
        take_back(loans)

    assert cache.TritonOps.__module__.startswith("finback")  # imported before a test replaced it
    interpreter.repair(monkeypatch)
    for module in (layer, footprint, model_runner):
        monkeypatch.setattr(module, "MAX_GRAPH_TOKENS", 1)
    monkeypatch.setattr(layer, "MIN_FETCH_ALL_TOKENS", large)
    monkeypatch.setattr(arena, "MIN_BYTES", 1)
    monkeypatch.setattr(residency, "FETCH_PROGRAMS", 2)
    monkeypatch.setattr(Loans, "take_back", take_back_after_collecting)
    gc.freeze()  # which keeps those collections short
    try:
        yield
    finally:
        gc.unfreeze()
