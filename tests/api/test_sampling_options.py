"""`repetition_penalty`, `min_tokens` and `stop_token_ids` on a real model."""

import math

import pytest
import torch

import finback
from finback.core.batch import LogitsEdit
from finback.stage.runner.logits import apply_edit
from support.speculating import knowing, speculate

PROMPT = list(range(20, 29))


@pytest.fixture(scope="module")
def model():
    with finback.load("demo", devices=["cpu"], ctx=256) as model:
        yield model


def ids(model, **options):
    return [token.id for token in model.submit(PROMPT, temperature=0, **options)]


class Only:
    """Allows one token, and nothing else."""

    def __init__(self, token):
        self._mask = (1 << token).to_bytes(token // 8 + 1, "little")

    def allowed(self):
        return self._mask

    def advance(self, token):
        pass


def test_a_penalty_divides_positive_logits_and_multiplies_others_before_the_bias():
    logits = torch.tensor([[4.0, -4.0, 4.0, -4.0, 0.0]] * 2, device="cpu")
    apply_edit(logits, LogitsEdit({0: 1.0}, None, bytes([0b10011]), 2.0))
    assert logits.tolist() == [[3.0, -8.0, 4.0, -4.0, 0.0]] * 2


@pytest.mark.parametrize("penalty", [0.2, 5.0])
def test_the_repetition_penalty_counts_the_prompt_and_the_answer(model, penalty):
    answer = ids(model, max_tokens=24, ignore_eos=True, repetition_penalty=penalty)
    history = PROMPT + answer
    for end, logits in enumerate(model.logits(history)[len(PROMPT) - 1 : -1].tolist(), len(PROMPT)):
        for token in set(history[:end]):
            logits[token] *= penalty if logits[token] < 0 else 1 / penalty
        assert logits[history[end]] == pytest.approx(max(logits), abs=0.05)
    assert answer != ids(model, max_tokens=24, ignore_eos=True)


def test_a_stop_token_ends_the_answer_and_is_counted_but_not_yielded(model):
    plain = ids(model, max_tokens=8, ignore_eos=True)
    before = plain[: plain.index(plain[3])]
    generation = model.submit(PROMPT, temperature=0, ignore_eos=True, stop_token_ids=[plain[3]])
    assert [token.id for token in generation] == before
    assert (generation.finish_reason, generation.completion_tokens) == ("stop", len(before) + 1)


@pytest.mark.parametrize("count", [0, 1, 5])
def test_min_tokens_holds_back_every_ending_for_exactly_so_long(model, count):
    for ending in (model.vocabulary.eos, 300):
        options = {"logit_bias": {ending: 100}, "stop_token_ids": [300], "max_tokens": 9}
        assert len(ids(model, min_tokens=count, **options)) == count


def test_a_constraint_that_allows_only_the_end_outranks_min_tokens(model):
    assert ids(model, min_tokens=3, constraint=Only(model.vocabulary.eos)) == []


@pytest.mark.parametrize("options", [{"repetition_penalty": 0.5}, {"repetition_penalty": 3}, {}])
def test_drafts_change_no_token(model, options):
    ending = {"min_tokens": 20, "logit_bias": {model.vocabulary.eos: 100}}
    try:
        speculate(model, None)
        plain, before = ids(model, **ending, **options), model.stats().drafted_tokens
        speculate(model, knowing([PROMPT + plain + [9] * 8], 1, len(model.vocabulary.tokens)))
        assert ids(model, **ending, **options) == plain
        assert (len(plain), model.stats().drafted_tokens > before) == (20, True)
    finally:
        speculate(model, None)


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 0},
        {"repetition_penalty": math.nan},
        {"repetition_penalty": 1e30},
        {"min_tokens": -1},
        {"min_tokens": 1.5},
        {"min_tokens": 5, "max_tokens": 4},
        {"stop_token_ids": [-1]},
        {"stop_token_ids": [10**9]},
        {"stop_token_ids": "end"},
        {"stop_token_ids": 3},
    ],
)
def test_a_bad_value_is_named(model, options):
    with pytest.raises(finback.RequestError, match=next(iter(options))):
        model.generate("a", **options)
