"""What a stage promises: results follow from the spans alone."""

import math
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from finback.core.batch import LAST_SAMPLED
from finback.core.errors import EngineError, ModelFileError
from finback.core.sampling import Sampling
from finback.model.forward import HiddenStates
from finback.model.kv_layout import SPARE_POSITIONS
from finback.weights.checkpoint import open_checkpoint
from support.golden import LOW_PRECISION, agreement
from support.stages import CPU, GPU, logits_of, open_stage, span, text

on_each_device = pytest.mark.parametrize("device", [CPU, GPU], scope="module")


def edited_copy(path, folder, tensor, data):
    copy = shutil.copy(path, folder / path.name)
    with copy.open("r+b") as file:
        file.seek(open_checkpoint(path).tensors[tensor].offset)
        file.write(data)
    return copy


@pytest.fixture(scope="module")
def stage(mini_q2, device):
    with torch.device("meta"), open_stage(mini_q2, device) as stage:
        yield stage


@pytest.mark.usefixtures("decode_once")
@on_each_device
def test_a_smaller_start_undoes_tokens(stage, device):
    """The undone tokens complete groups of both ratios and overwrite the rings."""
    prompt, rest = text(120), text(12, seed=1)
    for slot in (0, 1):
        stage.step([span(prompt, slot=slot)]).result()
    stage.step([span(text(SPARE_POSITIONS, seed=2), 120, slot=1)]).result()
    never_drafted, undone = (logits_of(stage, rest, start=120, slot=slot) for slot in (0, 1))
    assert torch.equal(undone, never_drafted)


@on_each_device
def test_a_step_can_follow_a_token_that_was_not_read_yet(stage, device):
    sampling = Sampling(seed=3, logprobs=1)
    first = stage.step([span(text(3), slot=2, sampling=sampling)])
    second = stage.step([span([LAST_SAMPLED], 3, slot=2, sampling=sampling)])
    (token,) = first.result()[0].tokens
    assert second.result() == stage.step([span([token.id], 3, slot=2, sampling=sampling)]).result()


@on_each_device
def test_any_thread_may_step(stage, device):
    with ThreadPoolExecutor(1) as thread:
        elsewhere = thread.submit(logits_of, stage, text(3)).result()
    assert torch.equal(elsewhere, logits_of(stage, text(3)))


@on_each_device
def test_nan_gives_no_token_and_spoils_no_later_sequence(stage, mini_q2, device, tmp_path):
    nan_for_token_0 = torch.tensor([math.nan], dtype=torch.float16, device="cpu").numpy().tobytes()
    path = edited_copy(mini_q2, tmp_path, "token_embd.weight", nan_for_token_0)
    sound = [token or 1 for token in text(9)]
    with open_stage(path, device) as damaged:
        (result,) = damaged.step([span([0] * 150, sampling=Sampling())]).result()
        assert (result.finite, result.tokens) == (False, ())
        assert torch.equal(logits_of(damaged, sound, 5), logits_of(stage, sound, 5))


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda:0"], scope="module")
def test_in_small_steps_a_row_has_the_same_bits_whatever_the_other_rows(stage, device):
    prompt, rest = text(250), text(12, seed=1)
    for slot in range(4):
        stage.step([span(prompt, slot=slot)]).result()
    alone = logits_of(stage, rest, 1, start=250)
    assert torch.equal(logits_of(stage, rest, 7, start=250, slot=1), alone)
    for i, token in enumerate(rest):
        other = span(text(1 + i % 7, seed=i), 250, slot=3)
        results = stage.step([other, span([token], 250 + i, slot=2, wants_logits=True)]).result()
        assert torch.equal(results[1].logits[0], alone[i])


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [5, 300])
def test_streams_as_loud_as_the_real_models_stay_finite_and_right(mini_q2, rows):
    """An RMS of 1,000, with outliers beyond f16's range, through the last layers and the head."""
    source = {"generator": torch.Generator().manual_seed(0), "device": "cpu"}
    loud = 1000 * torch.randn(rows, 4, 512, **source)
    loud[:, :, 7] *= 100
    logits = []
    for device in ("cuda:0", "cpu"):
        with open_stage(mini_q2, device, layers=range(2, 6)) as stage:
            hidden = HiddenStates(loud.to(device, copy=True))
            launched = stage.step([span(text(rows), wants_logits=True)], hidden)
            logits.append(launched.result()[0].logits)
    assert agreement(*logits, logits[0].argmax(1) == logits[1].argmax(1)).within(LOW_PRECISION)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda:0"], scope="module")
def test_no_step_waits_for_a_compilation(stage, device, monkeypatch):
    import triton

    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **k: compiled.append(k["repr"])
    )
    for rows in [*range(1, 200), *range(200, 1024, 13)]:
        stage.step([span(text(rows), sampling=Sampling(top_p=0.9), wants_logits=True)]).result()
    assert not compiled


@pytest.mark.parametrize("device", ["cpu"], scope="module")
@pytest.mark.parametrize(
    ("batch", "cause"),
    [
        ([], "1 to 1024 tokens"),
        ([span([1]), span([2])], "share a slot"),
        ([span([1], slot=4)], "no slot 4"),
        ([span([1], 1024)], "outside the context"),
        ([replace(span([1], 128), pages=(0,))], "past its pages"),
        ([replace(span([1]), pages=(32,))], "outside the pool"),
        ([span([1024])], "outside the vocabulary"),
    ],
)
def test_a_batch_that_would_corrupt_memory_is_refused(stage, device, batch, cause):
    with pytest.raises(ValueError, match=cause):
        stage.step(batch)


def test_a_later_stage_takes_only_whole_streams(mini_q2):
    with open_stage(mini_q2, layers=range(5, 6)) as stage:
        with pytest.raises(ValueError, match="takes hidden states"):
            stage.step([span([1])])
        with pytest.raises(ValueError, match="do not fit"):
            stage.step([span([1])], HiddenStates(torch.zeros(1, 512, device="cpu")))
    with pytest.raises(EngineError, match="closed"):
        stage.step([span([1])])


def test_a_hash_table_that_names_no_expert_is_refused(mini_q2, tmp_path):
    path = edited_copy(mini_q2, tmp_path, "blk.1.ffn_gate_tid2eid.weight", bytes([16, 0, 0, 0]))
    with pytest.raises(ModelFileError, match=r"blk\.1\.ffn_gate_tid2eid.* outside 0 to 15"):
        open_stage(path)
