"""The CPU's help without a GPU: Triton's interpreter rings, and the real threads answer."""

import pytest
import torch

from finback.ops.triton import experts, kernel_sets
from finback.stage.offload import assisted, layer
from finback.weights.formats import F16, Q8_0
from support.offload import RoutedExpertsInTriton, favour_the_cpu, tiny_steps, write_tiny
from support.stages import logits_of, open_stage
from support.twins import INTERPRETED

pytestmark = INTERPRETED

LAYERS, EXPERTS, USED, COLD = 2, 5, 2, 8


@pytest.fixture
def open_tiny(tmp_path, monkeypatch):
    monkeypatch.setattr(kernel_sets, "TritonOps", RoutedExpertsInTriton)
    monkeypatch.setattr(assisted, "TIMED_ROUNDS", 1)
    monkeypatch.setattr(assisted, "WAKING_SECONDS", 0)

    def open_with(format, **options):
        path = tmp_path / f"{format.name}.gguf"
        if not path.exists():
            write_tiny(path, LAYERS, EXPERTS, USED, format)
        return open_stage(path, "cpu", backend="triton", ctx=16, **options)

    with tiny_steps(monkeypatch, large=4):
        yield open_with


def short_turn_and_decodes(stage):
    return torch.cat([logits_of(stage, [1, 2]), logits_of(stage, [4, 5], 1, start=2)])


@pytest.mark.long
@pytest.mark.parametrize("pinned", [5, 3], ids=["pinned", "partly"])
def test_the_cpu_helps_in_turns_and_decodes_with_the_same_bits(open_tiny, pinned, monkeypatch):
    with open_tiny(Q8_0) as whole:
        expected = short_turn_and_decodes(whole)
    handed, take_back = [], layer.take_back

    def counting(launch, handover, routing, residency, outputs):
        handed.append((len(outputs), int((residency.on_cpu >= 0).sum())))
        take_back(launch, handover, routing, residency, outputs)

    monkeypatch.setattr(layer, "take_back", counting)
    room = pinned * LAYERS * 3 * Q8_0.nbytes((128, 128))
    with open_tiny(Q8_0, cold=COLD, pinned=room, assists=True) as stage:
        favour_the_cpu(stage)
        assert torch.equal(short_turn_and_decodes(stage), expected)
        report = stage.expert_report()
    assert {tokens for tokens, count in handed if count} == {1, 2}
    assert report.on_cpu == sum(count for tokens, count in handed if tokens == 1)
    assert (report.from_disk > 0) == (pinned < EXPERTS)


def test_a_cpu_that_rounds_differently_is_found_out_and_left_idle(open_tiny, monkeypatch, caplog):
    moe = experts.RoutedMoe.moe
    monkeypatch.setattr(
        experts.RoutedMoe,
        "moe",
        lambda *args: moe(*args).nextafter(torch.tensor(0.0, device="cpu")),
    )
    with open_tiny(Q8_0, cold=COLD, assists=True) as stage:
        logits_of(stage, [4])
        report = stage.expert_report()
    assert (report.misses > 0, report.on_cpu) == (True, 0)
    assert "round an expert differently" in caplog.text


@pytest.mark.long
def test_float_experts_are_the_cpus_only_if_the_user_asks(open_tiny):
    with open_tiny(F16, cold=COLD, assists=True) as stage:
        assert not any(cached.assistance for cached in stage._cache.layers.values())
        expected = logits_of(stage, [4])
    with open_tiny(F16, cold=COLD, assists=True, exact=False) as stage:
        favour_the_cpu(stage)
        torch.testing.assert_close(logits_of(stage, [4]), expected, rtol=0, atol=0.02)
        assert stage.expert_report().on_cpu > 0
