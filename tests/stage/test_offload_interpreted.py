"""Expert offload from end to end without a GPU: a hybrid `LocalStage` in Triton's interpreter.

The interpreter does each launch at once, so these tests see what is fetched, where to and in what
order. Only `test_offload.py`, on a GPU, can see a missing wait between CUDA streams.
"""

from dataclasses import dataclass

import pytest
import torch

from finback.ops.triton import kernel_sets
from finback.ops.triton.backend import TritonOps
from finback.stage.offload import disk
from finback.stage.offload.cache import ExpertCache
from finback.stage.offload.profile import read_profile
from finback.weights.checkpoint import open_checkpoint
from finback.weights.identity import layer_identity
from support.offload import RoutedExpertsInTriton, tiny_steps, write_tiny
from support.stages import logits_of, open_stage
from support.twins import INTERPRETED

pytestmark = [INTERPRETED, pytest.mark.long]

LAYERS, EXPERTS, COLD = 2, 4, 6  # so each layer has one hot slot
EXPERT_BYTES = 3 * 128 * 128 * 2
PROMPT, DECODED = [1, 2, 3], [4, 5, 6, 7]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("models") / "tiny.gguf", LAYERS, EXPERTS)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(RoutedExpertsInTriton, id="routed-experts"),
        pytest.param(TritonOps, id="every-kernel", marks=pytest.mark.slow),
    ],
)
def open_tiny(request, tiny):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(kernel_sets, "TritonOps", request.param)
        monkeypatch.setattr(disk, "SPARE_BYTES", EXPERT_BYTES)  # one expert in each request
        with tiny_steps(monkeypatch, large=len(PROMPT)):
            yield lambda **options: open_stage(tiny, "cpu", backend="triton", ctx=32, **options)


@pytest.fixture(scope="module")
def resident(open_tiny):
    """The logits of each position, with every expert on the device."""
    with open_tiny() as stage:
        return torch.cat(
            [logits_of(stage, PROMPT), logits_of(stage, DECODED, 1, start=len(PROMPT))]
        )


@dataclass(frozen=True)
class LayerView:
    """What one layer's residency says after a step."""

    hot: int | None  # the expert in its hot slot
    fetched: int  # how many experts were fetched, other than by a prefetch
    prefetched: int | None


def view_layers(cache: ExpertCache):
    views = []
    for cached in cache.layers.values():
        residency = cached.residency
        count, expert, *_ = residency.prefetch.tolist()
        hot = next((n for n, slot in enumerate(residency.hot_slot.tolist()) if slot >= 0), None)
        views.append(LayerView(hot, residency.moves[0].item(), expert if count else None))
    return views


def run_and_compare(stage, resident):
    """Check each step's bits. Returns each layer's views: after the prefill, then each decode."""
    steps, start = [], 0
    for tokens in [PROMPT, *([token] for token in DECODED)]:
        logits = logits_of(stage, tokens, start=start)
        expected = resident[start : start + len(tokens)]
        assert torch.equal(logits.view(torch.int32), expected.view(torch.int32)), f"at {start}"
        steps.append(view_layers(stage._cache))
        start += len(tokens)
    assert resident.isfinite().all()
    return list(zip(*steps, strict=True))


def test_pinned_experts_are_missed_evicted_and_prefetched_without_changing_a_bit(
    open_tiny, resident, caplog
):
    with open_tiny(cold=COLD) as stage:
        by_token_id, by_score = run_and_compare(stage, resident)
        report = stage.expert_report()
    assert "could not be pinned" not in caplog.text
    assert report.hits + report.misses == LAYERS * len(DECODED)
    for prefill, *decodes in (by_token_id, by_score):
        assert prefill == LayerView(hot=None, fetched=EXPERTS, prefetched=None)  # its slot is lent
        assert all(step.hot is not None for step in decodes)
    assert len({step.hot for step in by_token_id[1:]} | {step.hot for step in by_score[1:]}) > 1
    # A right prediction leaves nothing to fetch, and its expert goes on to win the hot slot.
    assert any(step.prefetched == step.hot and step.fetched == 0 for step in by_score)
    # After a wrong one, the miss is fetched as well.
    assert any(step.prefetched is not None and step.fetched == 1 for step in by_score)
    assert report.misses > sum(step.fetched for step in by_token_id[1:] + by_score[1:]) > 0


def test_unpinned_experts_give_the_same_bits_and_their_uses_are_saved(
    open_tiny, tiny, resident, tmp_path, caplog
):
    profile = tmp_path / "experts.json"
    with open_tiny(cold=COLD, pinned=0, expert_profile=profile) as stage:
        layers = run_and_compare(stage, resident)
        report = stage.expert_report()
    assert "8 of the 8 experts that cpu offloads could not be pinned" in caplog.text
    assert report.misses == sum(step.fetched for steps in layers for step in steps[1:]) > 0
    assert any(prefill.fetched > 1 for prefill, *_ in layers)  # so it took several requests
    for steps in layers:
        assert len({step.hot for step in steps}) > 1
        assert all(step.prefetched is None for step in steps)

    checkpoint, saved = open_checkpoint(tiny), read_profile(profile)
    uses = [saved[layer_identity(checkpoint, index)] for index in range(LAYERS)]
    assert [sum(counts) for counts in uses] == [len(PROMPT + DECODED)] * LAYERS
    most_used = [counts.index(max(counts)) for counts in uses]
    assert most_used != [0] * LAYERS  # which is how a stage starts without a profile
    with open_tiny(cold=COLD, pinned=0, expert_profile=profile) as restarted:
        assert [view.hot for view in view_layers(restarted._cache)] == most_used


def test_experts_come_from_host_slots_and_the_disk_with_the_same_bits(open_tiny, resident):
    with open_tiny(cold=COLD, pinned=2 * LAYERS * EXPERT_BYTES) as stage:
        run_and_compare(stage, resident)
        assert list(stage._cache._host.tiers.values()) == [(0, 3, 1), (0, 1, 3)]
