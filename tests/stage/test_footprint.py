"""Measured peak memory against the plan.

The planner's own tests take their expectations from `StageFootprint`, so only these can tell
whether its estimates are true.
"""

import gc
import weakref
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import finback
from finback.core.batch import PAGE_TOKENS, pages_for
from finback.core.sampling import Sampling
from finback.core.units import GIB, MIB
from finback.hardware.assumed import assume
from finback.model.cuts import token_shape
from finback.model.drafters.footprint import tap_bytes
from finback.model.footprint import activation_bytes
from finback.model.forward import HiddenStates
from finback.ops.backend import BACKENDS
from finback.planner.memory.budgets import GPU_OVERHEAD
from finback.planner.memory.pinning import routed_bytes
from finback.planner.options import Options
from finback.planner.plan import plan
from finback.stage.footprint import StageFootprint
from finback.stage.local import LocalStage
from finback.stage.memory import release_memory
from finback.stage.offload import arena
from finback.weights.checkpoint import open_checkpoint
from finback.weights.drafters.opening import with_drafter
from finback.weights.synth import PRESETS, write_synthetic
from finback.weights.synth.drafters import write_synthetic_drafter
from finback.weights.synth.v41 import V41_PRESETS
from support.marks import long
from support.stages import capacity_for, open_stage, place_layers, span, text

GPU_SIZES = {"ctx": 8192, "chunk": 4096, "max_streams": 4}


class LiveTensors(TorchDispatchMode):
    """Counts the bytes of the tensors that this thread allocates inside, until each is freed."""

    def __init__(self):
        super().__init__()
        self.live = 0
        self.peak = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function == torch.ops.aten.set_.source_Storage:  # borrowed memory
            return result
        inputs = storages_in((args, kwargs))
        for address, storage in storages_in(result).items():
            if address not in inputs:  # a view allocates nothing
                self.live += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self.live)
        return result

    def _free(self, size):
        self.live -= size


def storages_in(values):
    tensors = [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]
    return {each.untyped_storage().data_ptr(): each.untyped_storage() for each in tensors}


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    """Small models, in each of which another term of the activations' estimate dominates."""
    small = replace(PRESETS["mini"], layers=3, experts=8)
    presets = {
        "queries": replace(small, hidden_size=1024, heads=64),
        "experts": replace(small, hidden_size=2048, heads=16),
        # A token's activations are a quarter as wide as in V4.1 Flash.
        "v41": replace(
            V41_PRESETS["v41-slice"], hidden_size=1280, heads=16, expert_size=512, index_heads=16,
            engram_heads=2, index_top_k=128, candidate_blocks=512, vocab=1024, q_rank=256,
            out_rank=256, out_groups=2, experts=8, buckets=100,
        ),
    }  # fmt: skip
    folder = tmp_path_factory.mktemp("shapes")
    for name, preset in presets.items():
        write_synthetic(folder / name, preset)
        for kind in ["dspark"] if name == "v41" else ["dspark", "mtp"]:
            write_synthetic_drafter(folder / f"{name}-{kind}", preset, kind)
    return folder


def skip_triton_launches(monkeypatch):
    """Triton's ops then allocate what they do on a GPU, without the interpreter's slow kernels."""
    launcher = pytest.importorskip("finback.ops.triton.launcher").Launcher

    def zeros(self, *shape, dtype=torch.float32):
        return empty(self, *shape, dtype=dtype).zero_()

    empty = launcher.empty
    monkeypatch.setattr(launcher, "__call__", lambda *args, **options: None)
    monkeypatch.setattr(launcher, "empty", zeros)


@pytest.mark.parametrize("shape", ["queries", "experts", "v41"])
@pytest.mark.parametrize(("backend", "tokens"), [("cpu", 128), ("triton", 1024)])
def test_a_steps_tensors_fit_the_estimate_of_activations(
    shapes, shape, backend, tokens, monkeypatch
):
    """At these sizes a backend's fixed allowances would hide any error, so they are left out."""
    if backend == "triton":
        skip_triton_launches(monkeypatch)
    with open_stage(shapes / shape, ctx=tokens, backend=backend) as stage, LiveTensors() as used:
        stage.step([span(text(tokens))]).result()
    config = open_checkpoint(shapes / shape).config
    alone = shape == "v41"  # whose cuts cost too much to leave in, and have a test of their own
    estimate = activation_bytes(config, tokens, BACKENDS[backend].input_bytes, alone=alone)
    assert estimate / 2 < used.peak <= estimate


def test_a_deep_step_of_v41_fits_the_references_estimate(v41_tiny, monkeypatch):
    monkeypatch.setattr("finback.ops.reference.footprint.DECODED_BYTES", 0)  # it would hide all
    with open_stage(v41_tiny, ctx=8192, chunk=64) as stage, LiveTensors() as used:
        stage.step([span([5] * 64, 8192 - 64)]).result()
    estimate = stage._footprint.kernels(capacity_for(8192, chunk=64))
    assert estimate / 4 < used.peak <= estimate


@pytest.mark.parametrize("shape", ["queries", "experts", "v41"])
@pytest.mark.parametrize("tokens", [300, 1024])
def test_a_hybrids_step_fits_its_loan_and_gives_it_back(shapes, shape, tokens, monkeypatch, caplog):
    """The garbage collector is off, since a cycle that held some scratch would prolong the loan."""
    monkeypatch.setattr(arena, "MIN_WARNED_BYTES", 0)
    skip_triton_launches(monkeypatch)
    checkpoint = open_checkpoint(shapes / shape)
    with open_stage(shapes / shape, ctx=1024, backend="triton", cold=12) as stage:
        footprint, capacity = stage._footprint, capacity_for(1024)
        with LiveTensors():  # its first use imports modules, whose frames would hold a tensor
            torch.zeros(1, device="cpu")
        gc.disable()
        try:
            with LiveTensors() as used:
                stage.step([span(text(tokens), sampling=Sampling(seed=1))]).result()
            assert stage._cache._loans.outstanding
            stage.step([span([1], slot=1)]).result()
        finally:
            gc.enable()
        assert not stage._cache._loans.outstanding
        assert "more scratch" not in caplog.text
    fixed = 4 * checkpoint.config.vocab * 256  # for logits
    assert used.peak <= footprint.kernels(capacity) - footprint.borrowed(capacity) - fixed


@pytest.mark.parametrize("cold", [0, 12], ids=["resident", "hybrid"])
@pytest.mark.parametrize("drafter", ["experts-dspark", "experts-mtp", "queries-mtp", "v41-dspark"])
def test_a_step_that_a_drafter_observes_fits_its_plan(shapes, drafter, cold, monkeypatch, caplog):
    """What torch allocates for a drafter cannot come from a hybrid's loan."""
    monkeypatch.setattr(arena, "MIN_WARNED_BYTES", 0)
    skip_triton_launches(monkeypatch)
    checkpoint = with_drafter(open_checkpoint(shapes / drafter.split("-")[0]), shapes / drafter)
    layers, capacity = range(checkpoint.config.layers), capacity_for(1024)
    placement = place_layers(checkpoint, "cpu", layers, "triton", cold_experts=cold)
    with closing(LocalStage(checkpoint, placement, capacity)) as stage, LiveTensors() as used:
        stage.step([span(text(1024), sampling=Sampling(seed=1))]).result()
    assert "more scratch" not in caplog.text
    footprint, fixed = stage._footprint, 4 * checkpoint.config.vocab * 256  # for logits
    planned = footprint.kernels(capacity) + tap_bytes(checkpoint, capacity) - fixed
    assert used.peak <= planned - (footprint.borrowed(capacity) if cold else 0)


@pytest.mark.parametrize("cold", [0, 12], ids=["resident", "hybrid"])
@pytest.mark.parametrize("layers", [range(1, 3), range(3, 4), range(3, 5)], ids=str)
def test_a_step_between_cuts_of_v41_fits_its_plan(shapes, layers, cold, monkeypatch, caplog):
    monkeypatch.setattr(arena, "MIN_WARNED_BYTES", 0)
    skip_triton_launches(monkeypatch)
    capacity, cold = capacity_for(1024), min(cold, 2 * len(layers))
    with open_stage(shapes / "v41", layers=layers, backend="triton", cold=cold) as stage:
        footprint = stage._footprint
        shape = token_shape(footprint.checkpoint.config, layers.start)
        with LiveTensors() as used:
            entering = HiddenStates(torch.zeros(1024, *shape, device="cpu"))
            stage.step([span(text(1024))], entering).result()
        assert "more scratch" not in caplog.text
    assert used.peak <= footprint.kernels(capacity) - (footprint.borrowed(capacity) if cold else 0)


@pytest.mark.parametrize("backend", ["cpu", long("reference")])
def test_a_cpu_stage_stays_within_its_plan_with_a_full_pool(shapes, backend):
    checkpoint, slots, ctx = open_checkpoint(shapes / "queries"), 2, 2 * PAGE_TOKENS
    options = Options(backend=backend, ctx=ctx, chunk=slots * PAGE_TOKENS, max_streams=slots)
    placement = plan(checkpoint, assume(["cpu=16"]), options)
    [placed], capacity = placement.stages, placement.capacity
    assert capacity.pages == slots * pages_for(ctx)

    def largest_step(start):
        wanted = {"sampling": Sampling(seed=1), "saves": ((start, start + PAGE_TOKENS),)}
        tokens = text(PAGE_TOKENS)
        return [span(tokens, start, slot=slot, slots=slots, **wanted) for slot in range(slots)]

    with LiveTensors() as used, closing(LocalStage(checkpoint, placed, capacity)) as stage:
        loaded = used.live
        for start in range(0, ctx, PAGE_TOKENS):
            stage.step(largest_step(start)).result()
    footprint = StageFootprint.of(checkpoint, placed)
    assert used.peak - loaded <= footprint.step(capacity)
    assert used.peak <= placed.bytes


def test_each_page_and_slot_of_the_kv_cache_takes_what_is_planned(shapes):
    checkpoint = open_checkpoint(shapes / "queries")
    placement = plan(checkpoint, assume(["cpu=16"]), Options(backend="reference", ctx=1024))
    [placed], capacity = placement.stages, placement.capacity
    footprint = StageFootprint.of(checkpoint, placed)

    def unplanned_bytes(**sizes):
        sized = replace(capacity, **sizes)
        with LiveTensors() as used, closing(LocalStage(checkpoint, placed, sized)):
            return used.live - footprint.kv_cache(sized)

    fixed = unplanned_bytes(pages=8, slots=1)
    assert unplanned_bytes(pages=800, slots=1) == fixed
    assert unplanned_bytes(pages=8, slots=33) == fixed


def vram_that_offloads(checkpoint):
    """A `gpu_vram` that is short of the whole model by an eighth of its routed experts."""
    placement = plan(checkpoint, assume(["cuda:0=100"]), Options(**GPU_SIZES))
    [placed] = placement.stages
    capacity = replace(placement.capacity, pages=pages_for(GPU_SIZES["ctx"]))
    footprint = StageFootprint.of(checkpoint, placed)
    whole = footprint.weights() + footprint.kv_cache(capacity) + footprint.scratch(capacity)
    return (GPU_OVERHEAD + whole - routed_bytes(checkpoint, placed.layers) // 8) / GIB


@pytest.mark.gpu
@pytest.mark.parametrize("offloaded", [False, True], ids=["whole", "offloaded"])
@pytest.mark.parametrize("fixture", ["mini_q2", "slice_q2"])
def test_a_gpu_stage_stays_within_its_plan_with_a_full_pool(request, fixture, offloaded):
    """Torch's counters are this process's own, so other users of the card do not move them."""
    path, device = request.getfixturevalue(fixture), torch.device("cuda:0")
    checkpoint = open_checkpoint(path)
    gpu_vram = vram_that_offloads(checkpoint) if offloaded else None
    torch.cuda.init()
    release_memory(device)
    torch.cuda.reset_peak_memory_stats(device)
    held_by_other_tests = torch.cuda.memory_reserved(device)

    with finback.load(path, devices=["cuda:0"], gpu_vram=gpu_vram, **GPU_SIZES) as model:
        [placed], capacity = model.placement.stages, model.placement.capacity
        assert placed.hybrid == offloaded
        peak_of_loading = torch.cuda.max_memory_reserved(device)
        torch.cuda.reset_peak_memory_stats(device)
        loaded = torch.cuda.memory_allocated(device)
        # A whole context for every slot fills the pool, in steps of a whole chunk.
        prompts = [text(capacity.ctx - 8, seed) for seed in range(capacity.slots)]
        running = [model.submit(each, max_tokens=8, seed=1, ignore_eos=True) for each in prompts]
        assert [len(list(generation)) for generation in running] == [8] * capacity.slots
        peak_of_steps = torch.cuda.max_memory_allocated(device) - loaded
        peak = max(peak_of_loading, torch.cuda.max_memory_reserved(device)) - held_by_other_tests

    assert MIB < peak_of_steps <= StageFootprint.of(checkpoint, placed).step(capacity)
    assert peak <= placed.bytes
