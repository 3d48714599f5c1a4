"""Real kernels give the tokens and log-probabilities of plain decoding, whatever is drafted."""

from contextlib import closing
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import finback
from finback.core.batch import LAST_PROPOSED
from finback.core.placement import Placement
from finback.core.sampling import Sampling
from finback.core.saved_kv import PageContents, Restore
from finback.engine.engine import Engine
from finback.engine.logits_processor import LogitsProcessor
from finback.stage.assemble import open_stages
from finback.stage.runner.outcomes import Outcomes
from finback.weights.checkpoint import open_checkpoint
from finback.weights.drafters.opening import with_drafter
from finback.weights.synth.drafters import write_synthetic_drafter
from finback.weights.synth.presets import PRESETS
from support.drafter_files import write_official
from support.drafting import Pair
from support.marks import long
from support.speculating import Steered, check_every_drafter, knowing, speculate
from support.stages import CPU, GPU, capacity_for, place_layers, span, text

SIZES = {"ctx": 256, "chunk": 128, "max_streams": 4}
PROMPT = text(117)  # so that answers cross the boundaries at 120, 124, 128 and 132
KINDS = ("mtp", "dspark")


def backend_of(device):
    return "cpu" if device == "cpu" else "triton"


def open_on(checkpoint, device, **more):
    stage = place_layers(checkpoint, device, range(6), backend_of(device), **more)
    placement = Placement(stages=(stage,), capacity=capacity_for(256, chunk=128), reason="")
    return placement, open_stages(checkpoint, placement)


@pytest.fixture(scope="module", params=[CPU, GPU])
def model(request, mini_q2):
    with finback.load(mini_q2, devices=[request.param], prefix_cache=False, **SIZES) as model:
        yield model


@pytest.mark.parametrize(
    "options",
    [long({"temperature": 0}), {"seed": 3, "top_k": 40, "top_p": 0.9, "logit_bias": {5: 4.0}}],
    ids=["greedy", "sampled"],
)
def test_unsplit(model, options):
    check_every_drafter(model, PROMPT, 18, logprobs=2, **options)


@pytest.mark.parametrize("device", [CPU, GPU])
def test_split(mini_q2, device):
    with finback.load(mini_q2, devices=[device] * 3, **SIZES) as model:
        check_every_drafter(model, PROMPT, 18, temperature=0, logprobs=2)


@pytest.mark.gpu
@pytest.mark.parametrize("pinned", [2**40, 0], ids=["pinned", "from the file"])
def test_hybrid(mini_q2, mini_drafters, pinned):
    checkpoint = with_drafter(open_checkpoint(mini_q2), mini_drafters["dspark"])
    opened = open_on(checkpoint, "cuda:0", cold_experts=50, pinned_bytes=pinned)
    with finback.Model("mini", checkpoint.vocabulary, *opened) as model:
        plain = check_every_drafter(model, PROMPT, 18, temperature=0, logprobs=2)
        speculate(model, Steered(proposed=5, forced=7))
        options = {"max_tokens": 18, "temperature": 0, "logprobs": 2, "ignore_eos": True}
        assert list(model.submit(PROMPT, **options)) == plain


@pytest.mark.long
def test_the_end_of_the_context(model):
    check_every_drafter(model, text(246), 10, temperature=0)


class Phases:
    """Allows odd tokens for five samples, then any for five, and so on."""

    def __init__(self):
        self.seen = []

    def allowed(self):
        return None if len(self.seen) // 5 % 2 else b"\xaa" * 128

    def advance(self, token):
        self.seen.append(token)


@pytest.mark.parametrize("penalty", [0, 0.5])
def test_a_logits_edit_that_changes_within_a_verification(model, penalty):
    def answer(speculation):
        speculate(model, speculation)
        constraint = Phases()
        options = {"seed": 1, "ignore_eos": True, "frequency_penalty": penalty}
        generation = model.submit(PROMPT[:9], max_tokens=17, constraint=constraint, **options)
        tokens = [token.id for token in generation]
        assert tokens[:-1] == constraint.seen
        return tokens

    plain, before = answer(None), model.stats().accepted_tokens
    assert answer(knowing([PROMPT[:9] + plain], 1, 1024)) == plain
    assert (model.stats().accepted_tokens > before) == (not penalty)


@pytest.mark.parametrize("device", [CPU, GPU])
def test_spans_that_run_ahead_give_the_tokens_of_those_that_wait(mini_q2, mini_drafters, device):
    checkpoint = with_drafter(open_checkpoint(mini_q2), mini_drafters["dspark"])

    def answers(blocking):
        placement, stage = open_on(checkpoint, device)
        spans, step = [], stage.step
        stage.step = lambda batch, **options: spans.extend(batch) or step(batch, **options)
        with closing(
            Engine(stage, placement.capacity, vocab=1024, eos=1, blocking=blocking)
        ) as engine:
            ask = partial(engine.submit, PROMPT[:9], Sampling(seed=1, logprobs=2), ignore_eos=True)
            processor = LogitsProcessor(constraint=Phases(), frequency_penalty=0.5, vocab=1024)
            masked = list(ask(max_tokens=8, logits_processor=processor))
            speculate(engine, None if blocking else Steered(proposed=5, forced=2))
            return (masked, list(ask(max_tokens=12))), spans

    ahead, spans = answers(blocking=False)
    assert ahead == answers(blocking=True)[0]
    assert any(span.late_edit for span in spans)
    assert any(span.rewinds and LAST_PROPOSED in span.drafted for span in spans)


def misfit(model):
    """Pearson's statistic for pairs of tokens, against what the model's logits say of them."""
    prompt, ids, trials = PROMPT[:2], [10, 11, 12], 90
    options = {"temperature": 4.0, "logit_bias": dict.fromkeys(ids, 100), "ignore_eos": True}
    speculate(
        model, Steered(host_drafter=lambda _: SimpleNamespace(draft=lambda n: [10]), forced=1)
    )
    observed = torch.zeros(3, 3, device="cpu")
    for seed in range(trials):
        first, second, _ = model.submit(prompt, max_tokens=3, seed=seed, **options)
        observed[first.id - 10, second.id - 10] += 1
    logits = torch.stack([model.logits([*prompt, first])[-2:, ids] for first in ids])
    probs = (logits / 4).softmax(2)
    expected = trials * probs[0, 0][:, None] * probs[:, 1]
    return float(((observed - expected) ** 2 / expected).sum())


@pytest.mark.long
def test_the_distribution_is_kept_and_a_broken_rule_would_show(model, monkeypatch):
    limit, before = 26.1, model.stats()  # exceeded by chance once in 1,000, with 8 degrees
    assert misfit(model) < limit
    after = model.stats()
    assert after.drafted_tokens - before.drafted_tokens == 90
    assert 10 < after.accepted_tokens - before.accepted_tokens < 80

    record_acceptance = Outcomes.record_acceptance

    def take_every_draft(self, batch, inputs, sampled):
        (span,) = batch
        sampled[: span.drafts] = inputs.tokens[1 : 1 + span.drafts]
        return record_acceptance(self, batch, inputs, sampled)

    monkeypatch.setattr(Outcomes, "record_acceptance", take_every_draft)
    assert misfit(model) > limit


@pytest.mark.parametrize("kind", [pytest.param("mtp", marks=pytest.mark.long), "dspark"])
@pytest.mark.parametrize("device", [CPU, GPU])
def test_a_model_drafter_in_a_split_and_in_the_cache(
    mini_q2, mini_drafters, device, kind, tmp_path
):
    options = {"max_tokens": 12, "seed": 2, "logprobs": 1, "ignore_eos": True}
    prompt, sizes = text(150), {**SIZES, "kv_disk_dir": tmp_path}
    with finback.load(mini_q2, devices=[device], speculation=False, **sizes) as model:
        plain = [list(model.submit(prompt, **options)) for _ in range(2)]
    with finback.load(mini_q2, devices=[device] * 2, draft=mini_drafters[kind], **sizes) as model:
        speculate(model, Steered(proposed=model._engine.speculation.proposed, forced=7))
        for cached, expected in zip((0, 128), plain, strict=True):
            generation = model.submit(prompt, **options)
            assert list(generation) == expected
            assert generation.cached_tokens == cached
        assert model.stats().drafted_tokens > 20


@pytest.mark.long
@pytest.mark.parametrize("device", [CPU, GPU])
def test_a_checkpoints_drafter_with_more_experts_than_the_model(
    mini_q2, device, tmp_path, monkeypatch
):
    write_synthetic_drafter(tmp_path / "source", replace(PRESETS["mini"], experts=32), "mtp")
    (folder := tmp_path / "official").mkdir()
    write_official(folder, tmp_path / "source")
    options = {"max_tokens": 16, "seed": 2, "logprobs": 1, "ignore_eos": True}
    with finback.load(mini_q2, devices=[device], draft=folder, **SIZES) as model:
        if device == "cpu":  # every kernel is ready
            monkeypatch.delattr("finback.ops.cpu.compiler.Compiler.load")
        speculate(model, None)
        plain = list(model.submit(PROMPT[:9], **options))
        speculate(model, Steered(proposed=3, forced=3))
        assert list(model.submit(PROMPT[:9], **options)) == plain
        assert model.stats().drafted_tokens > 8


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("device", [CPU, GPU])
def test_proposals_follow_the_last_accepted_token(mini_q2, mini_drafters, device, kind):
    """They are the same after a verification as after plain steps, and after a restore."""
    checkpoint = with_drafter(open_checkpoint(mini_q2), mini_drafters[kind])
    asking = {"sampling": Sampling(seed=4), "propose": True}
    with closing(open_on(checkpoint, device)[1]) as stage:

        def run(*spans):
            return stage.step(spans).result()

        prompt = text(125)
        tokens, proposals = list(prompt), []
        for slot in (1, 2, 0):
            (result,) = run(span(prompt, slot=slot, **asking))
        for _ in range(6):
            tokens.append(result.tokens[0].id)
            saves = ((0, 128),) if len(tokens) == 128 else ()
            (result,) = run(span(tokens[-1:], len(tokens) - 1, saves=saves, **asking))
            proposals.append(result.proposal)
            if saves:
                (saved,) = result.saved
        assert len(set(proposals)) == 6
        assert set(saved.snapshot) == set(range(checkpoint.drafter.design.layers.stop))

        wrong = (tokens[127] + 1) % 1024
        first, second = run(
            span([*tokens[125:127], wrong, 9], 125, slot=1, drafts=3, **asking),
            span(tokens[125:129], 125, slot=2, drafts=3, **asking),
        )
        assert [token.id for token in first.tokens] == tokens[126:128]
        assert [token.id for token in second.tokens] == tokens[126:130]
        # A drafter's steps for two spans have over 8 tokens, for which a GPU has other kernels.
        same = list(map(int.__eq__, first.proposal + second.proposal, proposals[1] + proposals[3]))
        assert len(same) == 2 * len(proposals[0])
        assert all(same) if device == "cpu" else 2 * sum(same) >= len(same)

        restore = Restore([PageContents([3], saved.pages)], saved.snapshot)
        (resumed,) = run(span(tokens[128:129], 128, slot=3, restore=restore, **asking))
        assert resumed.proposal == proposals[3]


@pytest.mark.parametrize("kind", KINDS)
def test_a_stage_proposes_what_its_drafter_gives_alone(mini_q2, mini_drafters, kind):
    from finback.ops.cpu.backend import CpuOps  # a GPU's machine may have no LLVM

    checkpoint, prompt = with_drafter(open_checkpoint(mini_q2), mini_drafters[kind]), text(9)
    with closing(open_on(checkpoint, "cpu")[1]) as stage:
        (result,) = stage.step([span(prompt, sampling=Sampling(seed=4), propose=True)]).result()
    pair = Pair(mini_q2, mini_drafters[kind], backend=lambda config, _: CpuOps(config))
    options = {"count": {"mtp": 3, "dspark": 5}[kind], "temperature": 1.0, "seed": 4}
    drafts, _ = pair.after([*prompt, result.tokens[0].id], **options)
    assert drafts.tolist() == [list(result.proposal)]
