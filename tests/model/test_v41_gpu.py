"""V4.1 on a GPU's kernels: against the golden logits, and the same bits however it is run."""

from contextlib import closing

import pytest
import torch

from finback.stage.local import LocalStage
from finback.weights.checkpoint import open_checkpoint
from support.golden import V41_LOW_PRECISION, against_golden, load_golden
from support.offload import favour_the_cpu
from support.stages import (
    capacity_for,
    logits_of,
    open_split,
    open_stage,
    place_layers,
    sampled_after,
    span,
    text,
)
from support.v41_layouts import llama_cpp_keys, llama_cpp_tensors, write_tensors

pytestmark = pytest.mark.gpu

CTX, PINNED = 700, 2**30


def open_on_gpu(path, engram_bytes):
    checkpoint = open_checkpoint(path)
    layers = range(checkpoint.config.layers)
    placement = place_layers(checkpoint, "cuda:0", layers, engram_bytes=engram_bytes)
    return closing(LocalStage(checkpoint, placement, capacity_for(CTX)))


@pytest.fixture(scope="module")
def stage(v41_mini):
    with torch.device("meta"), open_on_gpu(v41_mini, PINNED) as stage:
        yield stage


def assert_golden(stage, chunk):
    golden = load_golden("v41-mini")
    found = against_golden(logits_of(stage, golden["tokens"].tolist(), chunk), golden, "rounded")
    print(f"chunks of {chunk}:", found)
    assert found.within(V41_LOW_PRECISION)


@pytest.mark.parametrize("chunk", [None, 128, 7, 1])
def test_it_has_the_goldens_logits(stage, chunk):
    assert_golden(stage, chunk)


def test_its_graphs_replay_what_is_launched(stage):
    assert stage.runner.replays(1)
    with stage.lane.current():
        assert not stage.runner.wrong_graphs()


def test_in_small_steps_a_token_has_the_same_bits_whatever_the_other_tokens(stage):
    """The tokens pass where the encoder's indexers, and then the candidates, start to drop some."""
    prompt, rest, found = text(61), text(64, seed=1), []
    for size in (1, 7, 64):
        stage.step([span(prompt)]).result()
        found.append(logits_of(stage, rest, size, start=61))
    assert all(torch.equal(each, found[0]) for each in found)


def test_tables_on_the_disk_give_the_same_bits(stage, v41_mini):
    with open_on_gpu(v41_mini, 0) as on_disk:
        for chunk in (150, 7):
            expected = logits_of(stage, text(170), chunk)
            assert torch.equal(logits_of(on_disk, text(170), chunk), expected)


def test_cuts_change_no_bits(stage, v41_mini):
    cuts = [1, 3, 7, 8]
    with open_split(v41_mini, ["cuda:0"] * 5, cuts, ctx=CTX, engram_bytes=PINNED) as split:
        for chunk in (150, 7):
            expected = logits_of(stage, text(170), chunk)
            assert torch.equal(logits_of(split, text(170), chunk), expected)


@pytest.mark.parametrize("pinned", [2**40, 6_000_000], ids=["ram", "disk"])
def test_offload_and_the_cpus_help_change_no_bits(v41_mini, pinned):
    """Engram's rows come from the disk, so its doorbells ring beside the experts'."""

    def answers(stage):
        cuts = [(1200, 1100), (14, 5)]
        chunked = [logits_of(stage, text(count), size)[-4:].tolist() for count, size in cuts]
        return chunked, sampled_after(stage, text(40), 20)

    with open_stage(v41_mini, "cuda:0", ctx=1280) as whole:
        expected = answers(whole)
    with open_stage(v41_mini, "cuda:0", ctx=1280, cold=90, pinned=pinned, assists=True) as hybrid:
        favour_the_cpu(hybrid)
        assert answers(hybrid) == expected
        report = hybrid.expert_report()
    assert 0 < report.on_cpu < report.misses
    assert (report.from_disk > 0) == (pinned < 2**40)


def test_llama_cpps_layout_has_the_goldens_logits(v41_mini, tmp_path):
    checkpoint, path = open_checkpoint(v41_mini), tmp_path / "llama.gguf"
    write_tensors(path, llama_cpp_keys(checkpoint), llama_cpp_tensors(checkpoint))
    with open_on_gpu(path, PINNED) as stage:
        for chunk in (None, 128, 7, 1):
            assert_golden(stage, chunk)
