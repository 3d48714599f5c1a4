"""The comparison of replayed graphs with launched steps, and `--no-graphs`."""

from contextlib import closing

import pytest
import torch

from finback.hardware.assumed import assume
from finback.planner.options import Options
from finback.planner.plan import plan
from finback.stage.local import LocalStage
from finback.weights.checkpoint import open_checkpoint
from support.planting import capture_on_the_cpu, stale_replays
from support.stages import capacity_for, logits_of, place_layers, sampled_after, text


def stage_of(path, device, layers=None, chunk=3, **more):
    checkpoint = open_checkpoint(path)
    placement = place_layers(checkpoint, device, layers or range(checkpoint.config.layers), **more)
    return closing(LocalStage(checkpoint, placement, capacity_for(256, chunk=chunk)))


@pytest.mark.parametrize("layers", [range(4), range(1, 3)], ids=["whole", "middle"])
@pytest.mark.parametrize("stale", [[], [1, 3]])
def test_stale_replays_are_found_and_no_others(tiny, monkeypatch, decode_once, layers, stale):
    with stage_of(tiny, "cpu", layers) as stage:
        capture_on_the_cpu(monkeypatch, stage.runner)
        stale_replays(monkeypatch, stale)
        assert stage.runner.wrong_graphs() == stale


def test_a_stage_that_drops_its_stale_graphs_answers_rightly(tiny, monkeypatch, decode_once):
    tokens = [5, 6, 7, 8]
    with stage_of(tiny, "cpu") as stage:
        expected = logits_of(stage, tokens, 2)
        capture_on_the_cpu(monkeypatch, stage.runner)
        stale_replays(monkeypatch, [2])
        assert not torch.equal(logits_of(stage, tokens, 2), expected)
        stage._check_graphs(stage.runner)
        assert torch.equal(logits_of(stage, tokens, 2), expected)


def test_a_plan_without_graphs_sets_no_memory_aside_for_a_prompts(tiny):
    checkpoint, hardware = open_checkpoint(tiny), assume(["cuda:0=24", "cpu=64"])
    (usual,), (without,) = (
        plan(checkpoint, hardware, Options(graphs=graphs, pool_tokens=2**18)).stages
        for graphs in (True, False)
    )
    assert (usual.graphs, usual.prompt_graphs) == ("on", True)
    assert (without.graphs, without.prompt_graphs) == ("off", False)
    assert without.bytes < usual.bytes


@pytest.mark.gpu
@pytest.mark.parametrize(
    "more", [{}, {"cold_experts": 60, "pinned_bytes": 2**40}], ids=["resident", "hybrid"]
)
def test_on_a_gpu_only_stale_graphs_are_dropped_and_no_bit_changes(
    mini_q2, monkeypatch, caplog, more
):
    def answer(graphs):
        with stage_of(mini_q2, "cuda:0", chunk=128, graphs=graphs, **more) as stage:
            assert stage.expert_report().hit_rate is None
            return sampled_after(stage, text(70), 5), stage.runner.replays(1)

    expected, _ = answer("on")
    assert answer("checked") == (expected, True)
    assert answer("off") == (expected, False)
    stale_replays(monkeypatch, [1, 2])
    assert answer("checked") == (expected, False)
    assert "for steps of 1, 2 tokens" in caplog.text
