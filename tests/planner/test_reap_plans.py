"""Plans for a model whose layers have different numbers of routed experts."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from finback.cli.main import main
from finback.core.units import GIB
from finback.hardware.devices import Gpu, Hardware
from finback.planner.memory.budgets import GPU_OVERHEAD
from finback.planner.options import Options
from finback.planner.plan import plan
from finback.planner.report.estimate import token_seconds
from finback.planner.report.stage_time import Workload
from finback.stage.footprint import StageFootprint
from finback.stage.offload.footprint import hot_experts, spread_evenly
from finback.weights.checkpoint import open_checkpoint
from support.gguf_files import listing, pack, write_hollow
from support.pruning import pruned_listing

PUBLISHED = (256,) * 3 + (192,) * 40
RAGGED = (256, 256, 256, 6, *range(20, 254, 6))


def flash(folder, keep):
    metadata, tensors = pruned_listing(*listing("flash"), keep)
    return open_checkpoint(
        write_hollow(folder / f"flash-{sum(keep)}.gguf", metadata, pack(tensors))
    )


@pytest.fixture(scope="module", params=[PUBLISHED, RAGGED], ids=["published", "ragged"])
def pruned(request, tmp_path_factory):
    return flash(tmp_path_factory.mktemp("flash"), request.param)


def machine(*sizes):
    gpus = tuple(
        Gpu(device=f"cuda:{n}", name="Card", architecture="sm_90", free=size, total=size)
        for n, size in enumerate(int(gib * GIB) for gib in sizes)
    )
    return Hardware(gpus=gpus, host_free=128 * GIB)


@given(st.integers(0, 80), st.lists(st.integers(0, 12), max_size=8))
def test_spreading_is_dealing_one_at_a_time(total, limits):
    deals = [index for done in range(12) for index, limit in enumerate(limits) if done < limit]
    assert spread_evenly(total, limits) == [deals[:total].count(i) for i in range(len(limits))]


@pytest.mark.parametrize("sizes", [(16,), (24,), (40,), (20, 20), (96,)], ids=str)
def test_a_plan_places_each_kept_expert_and_fills_the_gpu(pruned, sizes):
    placement, kept = plan(pruned, machine(*sizes), Options()), pruned.config.kept_experts
    assert any(stage.hybrid for stage in placement.stages) == (sizes != (96,))
    for stage in placement.stages:
        counts = kept[stage.layers.start : stage.layers.stop]
        hot = hot_experts(pruned.config, stage.layers, stage.cold_experts)
        assert stage.hot_experts == sum(hot) == sum(counts) - stage.cold_experts
        assert all(6 <= each <= count for each, count in zip(hot, counts, strict=True))
        assert stage.bytes <= stage.budget
        if stage.hybrid:
            part, cold = StageFootprint.of(pruned, stage), stage.cold_experts
            one_more = part.weights(cold - 1, placement.capacity) - part.weights(
                cold, placement.capacity
            )
            assert stage.budget - stage.bytes < one_more


def test_pruning_spares_a_resident_token_only_some_router_rows(pruned, tmp_path):
    def seconds(checkpoint):
        (stage,) = plan(checkpoint, machine(96), Options()).stages
        return token_seconds(Workload.of(checkpoint), machine(96), stage)

    assert 0.99 < seconds(pruned) / seconds(flash(tmp_path, (256,) * 43)) < 1


def test_the_plan_command(pruned, capsys):
    assert main(["plan", str(pruned.path), "--assume", "cuda:0=24", "--json"]) == 0
    (stage,) = json.loads(capsys.readouterr().out)["stages"]
    assert stage["hot_experts"] + stage["cold_experts"] == sum(pruned.config.kept_experts)


@pytest.mark.parametrize("layer", [10, 19])
def test_a_tight_split_weighs_each_layer_by_its_own_size(pruned, layer):
    """The GPUs just hold a cut that was named, so a free choice needs no offload either."""
    sizes = {"devices": ["cuda:0", "cuda:1"], "ctx": 4096, "chunk": 512, "max_streams": 1}
    named = plan(pruned, machine(96, 96), Options(**sizes, split=(layer, 43 - layer)))
    tight = machine(*((stage.bytes + GPU_OVERHEAD) / GIB + 0.1 for stage in named.stages))
    stages = plan(pruned, tight, Options(**sizes)).stages
    assert [stage.cold_experts for stage in stages] == [0, 0]
