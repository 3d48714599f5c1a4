"""`finback.load` on splits, and when memory turns out to be short."""

import logging
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import finback
from finback.core.errors import DeviceMemoryError
from finback.core.placement import Capacity, ExpertReport, Placement, StagePlacement
from finback.core.units import GIB
from finback.hardware import host
from finback.stage import assemble
from support.fake_stage import FakeStage
from support.vocabularies import small_vocabulary

SIZES = {"ctx": 128, "chunk": 4, "max_streams": 2}
A, B = (random.Random(length).choices(range(1024), k=length) for length in (5, 1))


def behaviour(model):
    """Logits of A, B and A again from another thread, then tokens that feed back into the model."""
    with ThreadPoolExecutor(1) as elsewhere:
        logits = torch.cat(list(elsewhere.map(model.logits, [A, B, A])))
    return logits, list(model.submit(B, max_tokens=2, seed=1, logprobs=1, ignore_eos=True))


def test_a_split_gives_the_same_bits(mini_q2):
    with finback.load(mini_q2, devices=["cpu"], **SIZES) as model:
        whole_logits, whole_tokens = behaviour(model)
    with finback.load(mini_q2, devices=["cpu"] * 3, split=[1, 3, 2], **SIZES) as model:
        logits, tokens = behaviour(model)
    assert torch.equal(logits, whole_logits)
    assert tokens == whole_tokens
    assert [len(stage.layers) for stage in model.placement.stages] == [1, 3, 2]


def test_the_hit_rate_is_reported_and_logged_once(caplog):
    capacity = Capacity(ctx=128, chunk=4, slots=1, pages=1)
    parts = {"layers": range(6), "embedding": True, "head": True, "bytes": 1, "budget": 1}
    hybrid = StagePlacement(
        device="cuda:0", backend="triton", hot_experts=40, cold_experts=56, **parts
    )
    stage = FakeStage(capacity)
    stage.expert_report = lambda: ExpertReport(hits=3, misses=1)
    placement = Placement(stages=(hybrid,), capacity=capacity, reason="")
    caplog.set_level(logging.INFO, "finback")
    with finback.Model("fake", small_vocabulary(), placement, stage) as model:
        assert model.expert_report() == ExpertReport(40, 56, 3, 1)
    model.close()
    assert caplog.messages == ["Experts: 40 hot, 56 cold, hit rate 75.0%."]


@pytest.fixture
def crowded(monkeypatch):
    """Another program takes memory during each of the first `times` loads."""

    def crowd(times):
        free, open_stages = [64 * GIB], assemble.open_stages

        def open_or_fail(*arguments, **options):
            if len(free) > times:
                return open_stages(*arguments, **options)
            free.append(free[-1] // 8)
            raise DeviceMemoryError("cpu ran out of memory")

        monkeypatch.setattr(host, "available_bytes", lambda: free[-1])
        monkeypatch.setattr(assemble, "open_stages", open_or_fail)

    return crowd


def test_a_failed_allocation_is_planned_again_with_what_is_free(mini_q2, crowded, caplog):
    crowded(times=1)
    with finback.load(mini_q2, devices=["cpu"], **SIZES) as model:
        assert model.placement.stages[0].budget == 7 * GIB
        assert model.logits([3]).isfinite().all()
    (warning,) = [record for record in caplog.records if record.levelno >= logging.WARNING]
    assert "Planned again" in warning.message


def test_a_second_failure_is_reported(mini_q2, crowded):
    crowded(times=2)
    with pytest.raises(finback.DeviceError, match="ran out of memory"):
        finback.load(mini_q2, devices=["cpu"], **SIZES)


def test_a_profile_that_could_not_be_saved_is_refused_before_loading(mini_q2, tmp_path):
    with pytest.raises(finback.OptionError, match="expert profile"):
        finback.load(mini_q2, devices=["cpu"], expert_profile=tmp_path / "absent" / "hot.json")
