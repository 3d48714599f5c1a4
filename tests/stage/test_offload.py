"""Expert offload changes no bit, whichever experts are hot and however the rest arrive."""

import json
from pathlib import Path

import pytest
import torch

from finback.core.errors import OptionError
from finback.stage.footprint import StageFootprint
from finback.stage.offload import arena, disk, footprint
from finback.stage.offload.pinning import PinnedMemory
from finback.stage.offload.profile import (
    MAX_USES,
    default_profile,
    faded,
    read_profile,
    update_profile,
)
from finback.weights.synth import Preset, write_synthetic
from support.offload import favour_the_cpu, swap_eagerly, tiers_of
from support.stages import logits_of, open_split, open_stage, sampled_after, span, text

GPU = "cuda:0"
ALL_COLD = 6 * 16
TWO_LAYERS = 2 * 16 * (2 * 33_792 + 43_008)  # of mini-q2's routed experts, in bytes


def a_b_a(stage):
    """Run steps of each size that the cache treats in its own way, some of them padded."""
    results = []
    for seed in (0, 1, 0):
        results.append(sampled_after(stage, text(40, seed), 20))
        for length, chunk in [(1200, 1100), (14, 5)]:
            results.append(
                logits_of(stage, text(length, seed), chunk).view(torch.int32).sum(1).tolist()
            )
    return results


@pytest.fixture(scope="module")
def resident(mini_q2):
    with open_stage(mini_q2, GPU, ctx=1280) as stage:
        return a_b_a(stage)


@pytest.mark.gpu
@pytest.mark.parametrize("pinned", [2**40, TWO_LAYERS, 0], ids=["pinned", "partly", "unpinned"])
@pytest.mark.parametrize("cold", [1, 21, 70, ALL_COLD])
def test_any_number_of_cold_experts_gives_the_same_bits(mini_q2, resident, cold, pinned, caplog):
    with open_stage(mini_q2, GPU, ctx=1280, cold=cold, pinned=pinned) as stage:
        assert a_b_a(stage) == resident
        report = stage.expert_report()
    assert (report.hits > 0) == (cold < ALL_COLD)
    assert report.misses > 0
    needs_disk = pinned == 0 or (pinned == TWO_LAYERS and cold > 2)
    assert caplog.text.count("could not be pinned") == needs_disk


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("refused", "logged"),
    [(["_in_place"], "were copied"), (["_in_place", "_blank"], "not be pinned")],
)
def test_a_driver_that_refuses_to_pin(mini_q2, resident, refused, logged, monkeypatch, caplog):
    def ask_the_impossible(self, tensor):
        assert not self._register(torch.empty(0, dtype=torch.uint8, device="cpu"), 0)

    for method in refused:
        monkeypatch.setattr(PinnedMemory, method, ask_the_impossible)
    with open_stage(mini_q2, GPU, ctx=1280, cold=60) as stage:
        assert a_b_a(stage) == resident
    assert logged in caplog.text


@pytest.mark.gpu
def test_hybrid_stages_compose_with_a_split(mini_q2, resident):
    hybrid = {"cold_experts": 25, "pinned_bytes": TWO_LAYERS}
    with open_split(mini_q2, [GPU, GPU], [3], ctx=1280, **hybrid) as stage:
        assert a_b_a(stage) == resident


@pytest.mark.gpu
@pytest.mark.parametrize("cold", [21, 70])
def test_small_tranches_and_borrowed_scratch_give_the_same_bits(
    mini_q2, resident, cold, monkeypatch
):
    monkeypatch.setattr(footprint, "STAGED_TOKENS", 1)
    monkeypatch.setattr(footprint, "TRANCHE_EXPERTS", 3)
    monkeypatch.setattr(arena, "MIN_BYTES", 1)
    with open_stage(mini_q2, GPU, ctx=1280, cold=cold) as stage:
        assert a_b_a(stage) == resident
        assert not stage._cache._loans.outstanding
        assert not stage.runner.model.embedding.data.is_cuda


@pytest.mark.gpu
@pytest.mark.parametrize(("pinned", "on_disk"), [(80, False), (30, True)], ids=["ram", "disk"])
def test_anchored_experts_are_swapped_without_changing_a_bit(
    mini_q2, resident, pinned, on_disk, monkeypatch
):
    monkeypatch.setattr(StageFootprint, "borrowed", lambda *_: TWO_LAYERS // 8)  # so some are kept
    monkeypatch.setattr(footprint, "STAGED_TOKENS", 1)
    swap_eagerly(monkeypatch)
    with open_stage(mini_q2, GPU, ctx=1280, cold=30, pinned=pinned * TWO_LAYERS // 32) as stage:
        before = [anchored for anchored, _ in tiers_of(stage)]
        assert a_b_a(stage) == resident
        assert [anchored for anchored, _ in tiers_of(stage)] != before
        assert (stage.expert_report().from_disk > 0) == on_disk


@pytest.mark.gpu
@pytest.mark.parametrize("pinned", [2**40, 3 * TWO_LAYERS // 2], ids=["pinned", "partly"])
def test_the_cpu_helps_without_changing_a_bit(mini_q2, resident, pinned):
    with open_stage(mini_q2, GPU, ctx=1280, cold=70, pinned=pinned, assists=True) as stage:
        favour_the_cpu(stage)
        assert a_b_a(stage) == resident
        report = stage.expert_report()
    assert 0 < report.on_cpu < report.misses


@pytest.mark.gpu
def test_the_cpu_helps_with_short_turns_at_the_true_size(tmp_path):
    """Only among many experts are some so rare in a turn that they multiply int8 inputs."""
    path = tmp_path / "wide.gguf"
    write_synthetic(path, Preset(layers=4), routing="skewed")

    def turns(stage):
        return [logits_of(stage, text(length))[-8:] for length in (70, 200, 256, 300)]

    with open_stage(path, GPU, ctx=512) as whole:
        expected = turns(whole)
    with open_stage(path, GPU, ctx=512, cold=800, assists=True) as stage:
        favour_the_cpu(stage)
        assert all(map(torch.equal, turns(stage), expected))
        logits_of(stage, text(256))
        assert all((each.residency.on_cpu >= 0).any() for each in stage._cache.layers.values())
    path.unlink()


@pytest.mark.gpu
def test_the_q4_mix(mini_q4):
    with open_stage(mini_q4, GPU) as whole, open_stage(mini_q4, GPU, cold=50) as hybrid:
        assert sampled_after(hybrid, text(200), 9) == sampled_after(whole, text(200), 9)


@pytest.fixture(scope="module")
def mixed_formats(tmp_path_factory):
    path = tmp_path_factory.mktemp("mixed") / "model.gguf"
    write_synthetic(path, "mini", "ud-iq3-xxs")
    return path


@pytest.mark.gpu
def test_layers_of_different_formats_alternate_in_the_staging_areas(mixed_formats):
    with open_stage(mixed_formats, GPU, ctx=1280) as whole:
        expected = a_b_a(whole)
    with open_stage(mixed_formats, GPU, ctx=1280, cold=70) as hybrid:
        assert a_b_a(hybrid) == expected


@pytest.mark.gpu
def test_predicted_experts_are_prefetched_and_change_no_count(mini_q2, resident, monkeypatch):
    from finback.stage.offload import cache

    with open_stage(mini_q2, GPU, ctx=1280, cold=70) as stage:
        assert a_b_a(stage) == resident
        assert any(layer.residency.prefetch[0] for layer in stage._cache.layers.values())
        report = stage.expert_report()
    monkeypatch.setattr(cache.ExpertCache, "_enable_prefetch", lambda *_: None)
    with open_stage(mini_q2, GPU, ctx=1280, cold=70) as stage:
        assert a_b_a(stage) == resident
        assert stage.expert_report() == report


@pytest.mark.gpu
def test_few_spare_slots_take_many_requests(mini_q2, resident, monkeypatch):
    monkeypatch.setattr(disk, "SPARE_BYTES", 250_000)
    with open_stage(mini_q2, GPU, ctx=1280, cold=70, pinned=0) as stage:
        assert a_b_a(stage) == resident


def misses_of_one_step(stage):
    before = stage.expert_report().misses
    stage.step([span([7])]).result()
    return stage.expert_report().misses - before


@pytest.mark.gpu
def test_the_hot_set_adapts_refills_after_a_prompt_and_survives_a_restart(mini_q2, tmp_path):
    options = {"ctx": 1280, "cold": 60, "expert_profile": tmp_path / "experts.json"}
    with open_stage(mini_q2, GPU, **options) as stage:
        assert misses_of_one_step(stage) > 0
        assert misses_of_one_step(stage) == 0
        logits_of(stage, text(1100))
        assert misses_of_one_step(stage) > 0  # the prompt has borrowed their slots
        assert [misses_of_one_step(stage) for _ in range(1200)] == [0] * 1200  # more than its uses
    with open_stage(mini_q2, GPU, **options) as restarted:
        assert misses_of_one_step(restarted) == 0


def test_a_profile_keeps_the_layers_of_other_stages_and_models(tmp_path):
    path = tmp_path / "experts.json"
    assert read_profile(path) == {}
    update_profile(path, {"a": [1, 2], "b": [3, 4]})
    update_profile(path, {"b": [5, 6]})
    assert read_profile(path) == {"a": [1, 2], "b": [5, 6]}
    assert list(tmp_path.iterdir()) == [path]


def test_two_writers_with_one_process_id_leave_a_whole_profile(tmp_path, caplog):
    path, write_text = tmp_path / "experts.json", Path.write_text

    def overtaken(file, content):
        write_text(file, content)
        monkeypatch.undo()
        update_profile(path, {"b": [3, 4]})

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(Path, "write_text", overtaken)
        update_profile(path, {"a": [1, 2]})
    assert read_profile(path)["a"] == [1, 2]
    assert "not saved" not in caplog.text


def test_a_profile_of_the_first_format_opens(tmp_path):
    path = tmp_path / "experts.json"
    text = '{"format": "finback-expert-profile", "version": 1, "layers": {"0f": [0, 9]}}\r\n'
    path.write_text(text, encoding="utf-8-sig")
    assert read_profile(path) == {"0f": [0, 9]}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("my notes", "not an expert profile"),
        ("[]", "not an expert profile"),
        ({"version": 2, "layers": {}}, "newer finback"),
        ({"version": 1, "layers": {"a": [-1]}}, "damaged"),
    ],
)
def test_another_file_is_refused_and_never_overwritten(tmp_path, content, cause, caplog):
    if isinstance(content, dict):
        content = json.dumps({"format": "finback-expert-profile", **content})
    path = tmp_path / "experts.json"
    path.write_text(content)
    with pytest.raises(OptionError, match=cause):
        read_profile(path)
    update_profile(path, {"a": [1]})
    assert path.read_text() == content
    assert "not saved" in caplog.text


@pytest.mark.parametrize("obstacle", ["finback", "finback/expert-profile.json"])
def test_a_default_profile_that_cannot_be_used_is_left_alone(
    tmp_path, obstacle, monkeypatch, caplog
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / obstacle).parent.mkdir(exist_ok=True)
    (tmp_path / obstacle).write_text("my notes")
    assert default_profile() is None
    assert "will not be remembered" in caplog.text
    assert (tmp_path / obstacle).read_text() == "my notes"


def test_old_counts_fade_and_keep_their_order():
    assert faded([0, 5, 3]) == [0, 5, 3]
    assert faded([0, 3 * MAX_USES, MAX_USES]) == [0, 3 * MAX_USES // 4, MAX_USES // 4]


def test_a_profile_in_a_missing_folder_is_refused_at_the_start(tmp_path):
    with pytest.raises(OptionError, match="No such file"):
        read_profile(tmp_path / "absent" / "experts.json")
