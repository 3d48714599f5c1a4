"""Hybrid stages without a GPU, on models small enough for Triton's interpreter."""

import gc
from contextlib import contextmanager

import torch

from finback.core.config import V4
from finback.core.progress import no_progress
from finback.ops.reference.backend import ReferenceOps
from finback.ops.triton import host_slots, residency, transfers
from finback.ops.triton.backend import TritonOps
from finback.stage import footprint
from finback.stage.offload import arena, layer, rebalance
from finback.stage.offload.loans import Loans
from finback.stage.runner import model_runner
from finback.weights.formats import F16
from finback.weights.gguf.metadata import read_config
from finback.weights.synth.mixes import Mix, Rule
from finback.weights.synth.presets import Preset, describe
from finback.weights.synth.recipes import recipes
from finback.weights.synth.v41 import V41Preset, describe_v41, v41_config, v41_recipes
from finback.weights.synth.writer import write_recipes
from support import interpreter


class RoutedExpertsInTriton(ReferenceOps, TritonOps):
    """Triton's kernels for all that touches a routed expert, and plain torch for the rest.

    The rest knows nothing of offload, and would take most of the interpreter's time.
    """

    def __init__(self, config, device, target):
        ReferenceOps.__init__(self, config, device)
        TritonOps.__init__(self, config, device, target)

    def hc_pre(self, residual, hc):
        x, residual = ReferenceOps.hc_pre(self, residual, hc)
        return x.half().float(), residual  # as Triton's experts and the CPU's both get it

    def pack(self, matrix):
        return TritonOps.pack(self, matrix) if matrix.shape[0] > 1 else matrix

    def moe(self, x, weights, routing):
        if routing is None:
            return ReferenceOps.moe(self, x, weights, None)
        return TritonOps.moe(self, x.half(), weights, routing)


def write_tiny(path, layers, experts, used=1, format=F16):
    """A model as small as the kernels take. Layer 0 routes by token id, and the rest by score."""
    preset = Preset(
        layers=layers, hidden_size=128, vocab=288, heads=1, q_rank=128, out_rank=128, out_groups=1,
        experts=experts, expert_size=128,
    )  # fmt: skip
    mix = Mix(1, (Rule("_exps", format), Rule("", F16)))
    metadata = describe(preset, mix)
    metadata[f"{V4}.expert_used_count"] = used
    metadata[f"{V4}.hash_layer_count"] = 1
    tensors = recipes(read_config(metadata, preset.vocab), mix)
    write_recipes(path, metadata, tensors, experts, 0, no_progress)
    return path


def write_tiny_v41(path, experts, format=F16):
    """Two layers of encoder, the second with Engram, and two of decoder, with a window of 2."""
    preset = V41Preset(
        ratios=(2, 2, 1, 1), kv_sources=(0, 2), index_sources=(0, 2, 3), engram_layers=(1,),
        hidden_size=128, vocab=288, heads=1, q_rank=128, out_rank=128, out_groups=1,
        experts=experts, expert_size=128, index_heads=16, engram_heads=2, buckets=50,
    )  # fmt: skip
    changes = {"head_dim": 128, "sliding_window": 2, "num_experts_per_tok": 2}
    metadata = describe_v41(preset) | {f"deepseek41.{k}": v for k, v in changes.items()}
    mix = Mix(1, (Rule("_exps", format), Rule("", F16)))
    tensors = v41_recipes(v41_config(metadata, preset.vocab), mix)
    write_recipes(path, metadata, tensors, experts, 0, no_progress)
    return path


@contextmanager
def tiny_steps(monkeypatch, *, large):
    """Only one token is then a small step, so many are a large one, and all scratch is borrowed."""

    def take_back_after_collecting(loans, take_back=Loans.take_back):
        if loans.outstanding:
            gc.collect()  # the interpreter leaves a kernel's arguments in reference cycles
        take_back(loans)

    interpreter.repair(monkeypatch)
    for module in (layer, footprint, model_runner):
        monkeypatch.setattr(module, "MAX_GRAPH_TOKENS", 1)
    monkeypatch.setattr(layer, "MIN_FETCH_ALL_TOKENS", large)
    monkeypatch.setattr(arena, "MIN_BYTES", 1)
    monkeypatch.setattr(transfers, "FETCH_PROGRAMS", 2)
    monkeypatch.setattr(Loans, "take_back", take_back_after_collecting)
    gc.collect()
    gc.freeze()  # which keeps those collections short
    yield


def swap_eagerly(monkeypatch):
    """A layer has its turn at every step, and any lead earns a swap."""
    monkeypatch.setattr(rebalance, "PERIOD_STEPS", 1)
    monkeypatch.setattr(host_slots, "MIN_RATIO", 1.0)
    monkeypatch.setattr(host_slots, "MIN_LEAD", 0.0)


def tiers_of(stage):
    """Each layer's anchored experts and its pinned ones."""
    return [
        (
            set((each.residency.hot_slot >= each.residency.anchors).nonzero()[:, 0].tolist()),
            set(each.pinned_experts()),
        )
        for each in stage._cache.layers.values()
    ]


def favour_the_cpu(stage):
    """The CPU gets about two thirds of the misses, however slow it is here and however busy."""
    costs = next(iter(stage._cache.layers.values())).residency.costs
    assert residency.Costs(*costs.tolist()).fetching > 0, "the CPU has failed its self-test"
    costs.copy_(torch.tensor(residency.Costs(1e-6, 1e-9, 1.6e-8, 0, 32), device="cpu"))
