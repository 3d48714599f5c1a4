"""Steps that run ahead, pause or are overtaken give the bits of steps that are taken one by one."""

import itertools
import threading
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import replace

import pytest
import torch

from finback.core.batch import LAST_PROPOSED, LAST_SAMPLED, LogitsEdit
from finback.core.errors import EngineError
from finback.core.sampling import Sampling
from finback.model import forward
from finback.stage.lane import Lane
from finback.stage.local import LocalStage
from finback.stage.pipeline import lane_queue, latch
from finback.stage.pipeline.boundary import Transfer
from finback.stage.pipeline.pipeline import Pipeline
from finback.weights.checkpoint import open_checkpoint
from finback.weights.drafters.opening import with_drafter
from support.stages import CPU, GPU, capacity_for, place_layers, sampled_after, span, text
from support.waiting import PATIENCE

SAMPLING = Sampling(seed=1, logprobs=2)
on_each_device = pytest.mark.parametrize("device", [CPU, GPU])
on_one_lane_and_two = pytest.mark.parametrize("cuts", [(), (2,)], ids=["one lane", "two lanes"])


@contextmanager
def pipeline(path, device, cuts=(), *, draft=None, ctx=1024, **placing):
    checkpoint = with_drafter(open_checkpoint(path), draft)
    backend = "cpu" if device == "cpu" else "triton"
    edges = itertools.pairwise([0, *cuts, checkpoint.config.layers])
    parts = [place_layers(checkpoint, device, range(*edge), backend, **placing) for edge in edges]
    stages = [LocalStage(checkpoint, part, capacity_for(ctx)) for part in parts]
    with closing(Pipeline(stages)) as opened:
        yield opened


def sampled(future):
    return [token for result in future.result() for token in result.tokens]


@on_each_device
@on_one_lane_and_two
def test_verifications_that_run_ahead_give_the_plain_tokens(mini_q2, device, cuts):
    prompt = text(5)
    with pipeline(mini_q2, device, cuts) as stage:
        expected = sampled_after(stage, prompt, 16)
        ids = [token.id for token in expected]
        launched = [stage.step([span(prompt, slot=1, sampling=SAMPLING)])]
        # Each start counts every draft of the span before as accepted, as an engine's would.
        done, start, rewinds = 1, len(prompt), False
        for right, wrong in [(3, 0), (1, 2), (0, 4), (0, 0), (2, 1), (0, 1)]:
            drafts = ids[done : done + right] + [(ids[done + right] + 1) % 1024] * wrong
            options = {"drafts": len(drafts), "rewinds": rewinds, "sampling": SAMPLING}
            launched.append(stage.step([span([LAST_SAMPLED, *drafts], start, slot=1, **options)]))
            start = len(prompt) + done + len(drafts)
            done, rewinds = done + right + 1, bool(drafts)
        assert [token for future in launched for token in sampled(future)] == expected[:done]


@on_each_device
@on_one_lane_and_two
@pytest.mark.parametrize("kind", ["mtp", "dspark"])
def test_a_proposal_is_verified_before_it_is_read(mini_q2, mini_drafters, device, cuts, kind):
    prompt, options = text(5), {"sampling": SAMPLING, "propose": True}
    with pipeline(mini_q2, device, cuts, draft=mini_drafters[kind]) as stage:
        [result] = stage.step([span(prompt, **options)]).result()
        expected, start = [result], len(prompt)
        for _ in range(3):
            tokens = [result.tokens[-1].id, *result.proposal[:2]]
            [result] = stage.step([span(tokens, start, drafts=2, **options)]).result()
            expected.append(result)
            start += len(result.tokens)

        launched, start = [stage.step([span(prompt, slot=1, **options)])], len(prompt)
        for index in range(3):
            tokens, rewinds = [LAST_SAMPLED, LAST_PROPOSED, LAST_PROPOSED], index > 0
            ahead = span(tokens, start, slot=1, drafts=2, rewinds=rewinds, **options)
            launched.append(stage.step([ahead]))
            start = len(prompt) + sum(len(each.tokens) for each in expected[1 : index + 1]) + 3
        assert [future.result()[0] for future in launched] == expected


@on_each_device
def test_proposed_drafts_are_the_ones_that_a_step_runs(mini_q2, mini_drafters, device):
    options = {"sampling": SAMPLING, "drafts": 2, "wants_logits": True}
    with pipeline(mini_q2, device, draft=mini_drafters["dspark"]) as stage:
        [first] = stage.step([span(text(5), sampling=SAMPLING, propose=True)]).result()
        ahead = stage.step([span([LAST_SAMPLED, LAST_PROPOSED, LAST_PROPOSED], 5, **options)])
        told = stage.step([span([first.tokens[0].id, *first.proposal[:2]], 5, **options)])
        assert torch.equal(ahead.result()[0].logits, told.result()[0].logits)


@on_each_device
@on_one_lane_and_two
def test_only_the_sampling_waits_for_a_late_edit(mini_q2, device, cuts, monkeypatch):
    only_seven, late, waiting = (
        LogitsEdit({}, bytes([128]) + bytes(127)),
        Future(),
        threading.Event(),
    )
    monkeypatch.setattr(late, "result", lambda: (waiting.set(), Future.result(late))[1])
    with pipeline(mini_q2, device, cuts) as stage:
        expected = sampled_after(stage, text(4), 1) + sampled(
            stage.step([span([LAST_SAMPLED], 4, sampling=SAMPLING, logits_edit=only_seven)])
        )
        expected += sampled(stage.step([span([7], 5, sampling=SAMPLING)]))
        launched = [
            stage.step([span(text(4), slot=1, sampling=SAMPLING)]),
            stage.step([span([LAST_SAMPLED], 4, slot=1, sampling=SAMPLING, late_edit=late)]),
            stage.step([span([LAST_SAMPLED], 5, slot=1, sampling=SAMPLING)]),
        ]
        try:
            first = sampled(launched[0])
            assert waiting.wait(PATIENCE)
            assert not launched[1].done()
        finally:
            late.set_result(only_seven)
        assert first + sampled(launched[1]) + sampled(launched[2]) == expected
        assert expected[1].id == 7


def layers_run(monkeypatch):
    """The number of tokens in each attention layer that Python launches from here on."""
    sizes, attention = [], forward.attention

    def noting(ops, x, *rest):
        sizes.append(len(x))
        return attention(ops, x, *rest)

    monkeypatch.setattr(forward, "attention", noting)
    return sizes


@pytest.mark.parametrize(
    ("device", "length", "placing"),
    [
        ("cpu", 130, {}),
        pytest.param("cuda:0", 1500, {}, marks=pytest.mark.gpu),
        *(
            pytest.param("cuda:0", length, placing, marks=pytest.mark.gpu)
            for length in (300, 1500)
            for placing in ({"cold_experts": 16, "pinned_bytes": 2**40}, {"cold_experts": 16})
        ),
    ],
    ids=str,
)
@on_one_lane_and_two
def test_decodes_run_between_a_prompts_layers(mini_q2, device, length, placing, cuts, monkeypatch):
    monkeypatch.setattr(lane_queue, "PERIOD_SECONDS", 0)
    monkeypatch.setattr(lane_queue, "PERIOD_SECONDS_A_TOKEN", 0)
    prompt = span(text(length, 1), slot=1, sampling=SAMPLING, saves=((0, 128),))
    with pipeline(mini_q2, device, cuts, ctx=2048, **placing) as stage:
        [alone], expected = stage.step([prompt]).result(), sampled_after(stage, text(3), 12)
        events, launch, queued = [], LocalStage.launch, threading.Event()

        def noting(self, batch, *inputs):
            assert queued.wait(PATIENCE)
            if self is stage.stages[0]:
                events.append("launch" if len(batch[0].tokens) < 64 else "prompt begins")
            launched = yield from launch(self, batch, *inputs)
            if self is stage.stages[0] and len(batch[0].tokens) > 64:
                events.append("prompt ends")
            return launched

        monkeypatch.setattr(LocalStage, "launch", noting)
        decodes = [stage.step([span(text(3), slot=2, sampling=SAMPLING)])]
        beside = stage.step(
            [span(prompt.tokens, slot=3, sampling=SAMPLING, saves=prompt.saves)], background=True
        )
        for position in range(3, 14):
            decodes.append(stage.step([span([LAST_SAMPLED], position, slot=2, sampling=SAMPLING)]))
        queued.set()
        assert [token for future in decodes for token in sampled(future)] == expected
        [result] = beside.result()
        assert beside.done()

    assert result.tokens == alone.tokens
    for layer, snapshot in alone.saved[0].snapshot.items():
        assert (result.saved[0].snapshot[layer] == snapshot).all()
    assert events[:2] == ["launch", "prompt begins"]  # it overtakes no earlier step
    assert 2 <= events.index("prompt ends") - 2 <= 6


@pytest.mark.gpu
@pytest.mark.parametrize("draft", [None, "dspark"])
def test_a_short_prompt_replays_with_its_snapshots(mini_q2, mini_drafters, draft, monkeypatch):
    def turns(stage):
        results = []
        for length in (65, 100, 128, 300, 700, 1024):
            stage.step([span(text(100))]).result()
            ends = range(128, 100 + length + 1, 128)
            for saves in (ends[:1], ends[-3:]):
                saves = tuple((0, end) for end in saves)
                turn = span(text(length, 2), 100, sampling=SAMPLING, saves=saves)
                results += stage.step([turn], background=True).result()
                stage.step([span(text(100))]).result()
        return results

    options = {"ctx": 2048, "draft": mini_drafters.get(draft)}
    with pipeline(mini_q2, "cuda:0", prompt_graphs=False, **options) as stage:
        expected = turns(stage)
    with pipeline(mini_q2, "cuda:0", **options) as stage:
        launched = layers_run(monkeypatch)
        results = turns(stage)
    assert not launched
    for result, wanted in zip(results, expected, strict=True):
        assert replace(result, saved=()) == replace(wanted, saved=())
        for saved, whole in zip(result.saved, wanted.saved, strict=True):
            for layer in range(6):  # a drafter's window is no part of any answer
                assert (saved.snapshot[layer] == whole.snapshot[layer]).all()


@pytest.mark.gpu
class TestLatch:
    @pytest.fixture
    def shut(self):
        lane, arriving = Lane("cuda:0"), Future()
        with closing(latch.Latch.for_lane(lane)) as opened, lane.current():
            received, delivered = opened.receive(arriving, (2, 3), torch.float32)
            passed = lane.mark()
            assert not passed.query()
            yield arriving, received, delivered
        lane.drain()

    def test_the_device_waits_for_a_tensor_that_comes_later(self, shut):
        arriving, received, delivered = shut
        values = torch.arange(6.0, device="cpu").view(2, 3)
        threading.Timer(0.05, arriving.set_result, [Transfer(values, None)]).start()
        assert torch.equal(received.cpu(), values)
        delivered.result()

    def test_a_tensor_that_never_comes_is_an_error(self, shut, monkeypatch):
        _, received, delivered = shut
        monkeypatch.setattr(latch, "WATCHDOG_SECONDS", 0.1)
        assert not received.cpu().any()
        with pytest.raises(EngineError, match="did not come"):
            delivered.result()
