"""V4.1's state in a stage: across cuts, in batches, after rejected drafts and a skipped decoder."""

import random
from contextlib import closing
from dataclasses import replace

import pytest
import torch

import finback
from finback.core.placement import Placement
from finback.model.cuts import carried
from finback.model.forward import HiddenStates
from finback.stage.assemble import open_stages
from finback.stage.runner.graph_check import bits_of, trial_steps
from finback.stage.runner.model_runner import ModelRunner
from finback.stage.runner.results import Outputs
from finback.weights.checkpoint import open_checkpoint
from finback.weights.synth.v41 import V41_PRESETS, describe_v41, v41_config
from support.marks import long
from support.ranks import load_split
from support.saved import assert_same, poison, resumed, saved_by
from support.scripts import PLAIN, V41_LEAD, VOCAB
from support.stages import capacity_for, logits_of, open_stage, place_layers, span

pytestmark = pytest.mark.usefixtures("decode_once")


def text(length, seed=0):
    return random.Random(seed).choices(range(VOCAB), k=length)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)


def cut_everywhere(path, **options):
    checkpoint = open_checkpoint(path)
    stages = tuple(
        place_layers(checkpoint, "cpu", range(layer, layer + 1))
        for layer in range(checkpoint.config.layers)
    )
    placement = Placement(stages=stages, capacity=capacity_for(512), reason="")
    return closing(open_stages(checkpoint, placement, **options))


def test_flashs_cuts_carry_only_what_later_layers_read():
    preset = replace(V41_PRESETS["v41-flash"], vocab=1024)
    config = v41_config(describe_v41(preset), preset.vocab)
    extras = {cut: tuple(carried(config, cut)[2:]) for cut in range(1, 40)}
    entry = (288 // 4, 68 // 4)
    expected = dict.fromkeys(range(1, 40), (*entry, 512, 0))
    expected |= dict.fromkeys(range(21, 36), (*entry, 512, 2048))
    expected |= dict.fromkeys((24, 28, 32, 36), (*entry, 0, 2048))
    assert extras == expected | dict.fromkeys((1, 2, 8, 14, 20), (0, 0, 0, 0))


@pytest.mark.parametrize("roundings", [True, pytest.param(False, marks=pytest.mark.long)])
def test_every_cut_gives_the_same_bits_and_the_same_saved_kv(v41_tiny, roundings):
    tokens = text(140)

    def behaviour(stage):
        [saved] = saved_by(stage, span(tokens[:133], saves=((0, 128),)))
        following = logits_of(stage, tokens[133:], 3, start=133)
        return saved, following, resumed(stage, saved, tokens[128:], slot=2)

    with open_stage(v41_tiny, ctx=512, roundings=roundings) as whole:
        saved, *logits = behaviour(whole)
    with cut_everywhere(v41_tiny, roundings=roundings) as split:
        other, *other_logits = behaviour(split)
    assert all(map(torch.equal, logits, other_logits))
    assert_same(other.pages, saved.pages)
    assert_same(other.snapshot, saved.snapshot)
    if not roundings:
        assert_close(logits[1][5:], logits[0])


@pytest.mark.long
def test_two_stages_of_two_ranks_answer_as_one_device(v41_tiny):
    def answer(model):
        generation = model.submit(text(300), max_tokens=3, temperature=0, logprobs=0)
        return [(token.id, pytest.approx(token.logprob, abs=2e-4)) for token in generation]

    with finback.load(v41_tiny, devices=["cpu"], chunk=128, **PLAIN) as model:
        expected = [(token, logprob.expected) for token, logprob in answer(model)]
    with load_split(v41_tiny, 2, stages=2, split=[3, 2], chunk=128, **PLAIN) as model:
        assert answer(model) == expected


def test_the_trial_of_a_graph_fits_a_cut_and_compares_only_what_is_specified(v41_tiny):
    config = open_checkpoint(v41_tiny).config
    with open_stage(v41_tiny, ctx=512, layers=range(1, 3)) as stage:
        for trial, hidden in trial_steps(config, 1, 8, 512, torch.device("cpu")):
            output = stage.step([trial], HiddenStates(hidden)).hidden
            compared = bits_of(stage.runner.model, Outputs(output), trial)
            assert output.values[:, :512].isfinite().all()
            assert len(compared) == output.values.numel() - len(trial.tokens) * (12 + 4)


def test_a_batch_with_padding_in_used_slots_gives_each_sequence_its_own_logits(v41_tiny):
    first, second = text(71, seed=1), text(3, seed=2)
    with open_stage(v41_tiny, ctx=512, roundings=False) as stage:
        alone = [logits_of(stage, tokens) for tokens in (first, second)]
        poison(stage)
        logits_of(stage, first[:69])
        stage.runner.rehearse([2])  # padding names slot 0, and at position 0 completes a group
        batch = [span(second, slot=1, wants_logits=True), span(first[69:], 69, wants_logits=True)]
        found = [result.logits for result in stage.step(batch).result()]
    assert_close(found[0], alone[1])
    assert_close(found[1], alone[0][69:])


@pytest.mark.parametrize("kept", [61, long(62)])
def test_rejected_drafts_reach_no_later_hash_pair_or_entry(v41_tiny, kept):
    tokens = text(68)
    with open_stage(v41_tiny, ctx=512) as stage:
        logits_of(stage, tokens[:kept])
        expected = logits_of(stage, tokens[kept:], 1, start=kept)
        logits_of(stage, tokens[:kept], slot=1)
        logits_of(stage, text(16, seed=9), start=kept, slot=1)
        assert torch.equal(logits_of(stage, tokens[kept:], 1, start=kept, slot=1), expected)


@pytest.mark.parametrize("split", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_skipped_decoder_is_exact_again_after_its_lead(v41_tiny, split):
    tokens, skipped = text(260), 256 - V41_LEAD
    with open_stage(v41_tiny, ctx=512, roundings=False) as stage:
        [expected_kv] = saved_by(stage, span(tokens[:256], saves=((0, 256),)))
        expected = logits_of(stage, tokens)
    opened = cut_everywhere if split else open_stage
    with opened(v41_tiny, roundings=False) as stage:
        for local in stage.stages if split else [stage]:
            poison(local)
        for start in (0, 80):
            stage.step([span(tokens[start : start + 80], start, skips_decoder=True)]).result()
        last = span(tokens[skipped:], skipped, saves=((0, 256),), wants_logits=True)
        [result] = stage.step([last]).result()
    assert_close(result.logits[V41_LEAD - 1 :], expected[255:])
    assert not torch.allclose(result.logits[0], expected[skipped], atol=0.01)  # it did skip
    [saved] = result.saved
    for ours, theirs in ((saved.pages, expected_kv.pages), (saved.snapshot, expected_kv.snapshot)):
        for layer, array in theirs.items():
            assert_close(ours[layer].view("<f4"), array.view("<f4"))


def test_a_span_that_skips_may_share_its_step_with_one_that_needs_the_decoder(v41_tiny):
    """Each of its steps ends inside a pair of tokens."""
    skipping, other = text(140 + V41_LEAD, seed=1), text(9, seed=2)
    with open_stage(v41_tiny, ctx=512, roundings=False) as stage:
        alone = [logits_of(stage, tokens) for tokens in (skipping, other)]
        poison(stage)
        stage.step([span(skipping[:71], skips_decoder=True)]).result()
        mixed = [
            span(skipping[71:139], 71, skips_decoder=True),
            span(other, slot=1, wants_logits=True),
        ]
        assert_close(stage.step(mixed).result()[1].logits, alone[1])
        assert_close(logits_of(stage, skipping[139:], start=139)[-2:], alone[0][-2:])


@pytest.mark.long
def test_a_long_prompt_runs_the_decoder_only_before_its_snapshots_and_its_end(
    v41_tiny, monkeypatch
):
    prompt, spans, launch = text(700), [], ModelRunner.launch
    edited = prompt[:400] + text(9, seed=1)
    monkeypatch.setattr(
        ModelRunner,
        "launch",
        lambda self, batch, *rest: spans.extend(batch) or launch(self, batch, *rest),
    )

    def ask(model, tokens):
        spans.clear()
        generation = model.submit(tokens, max_tokens=2, temperature=0, logprobs=0, ignore_eos=True)
        answer = list(generation)
        ran = [(each.start, each.end) for each in spans if not each.skips_decoder][:-1]
        whole = model.logits([*tokens, answer[0].id])[-2:].log_softmax(1)
        assert [token.id for token in answer] == whole.argmax(1).tolist()
        assert [token.logprob for token in answer] == pytest.approx(
            whole.amax(1).tolist(), abs=2e-4
        )
        return generation.cached_tokens, ran

    with finback.load(v41_tiny, devices=["cpu"], **PLAIN | {"ctx": 1024, "chunk": 256}) as model:
        assert ask(model, prompt) == (0, [(512, 700)])  # 32 tokens more are not worth a step
        assert ask(model, prompt) == (640, [(640, 700)])
        assert ask(model, edited) == (0, [(256, 409)])
        assert ask(model, edited[:-1]) == (384, [(384, 408)])
        # It parts from the first prompt at 130, and both that snapshot and its end need a run.
        assert ask(model, prompt[:130] + text(270, seed=2)) == (
            0,
            [(0, 128), (384 - V41_LEAD, 400)],
        )
