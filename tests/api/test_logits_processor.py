"""Biases, penalties, constraints and a prompt's scores, against the model's own logits."""

import math
from collections import Counter

import pytest

import finback
from finback.core.errors import EngineError, RequestError
from support.stages import CPU, GPU

pytestmark = pytest.mark.parametrize("device", [CPU, GPU], scope="module")
PROMPT = list(range(20, 29))
GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def model(device):
    with finback.load("demo", devices=[device], ctx=512, chunk=200) as model:
        yield model


class Script:
    """Allows one given token at a time; None allows any, and -1 none."""

    def __init__(self, tokens):
        self.tokens = list(tokens)

    def allowed(self):
        token = self.tokens[0]
        return None if token is None else (1 << token + 1 >> 1).to_bytes(9999, "little")

    def advance(self, token):
        assert self.tokens.pop(0) in (token, None)


def ids(generation):
    return [token.id for token in generation]


def test_a_constraint_is_obeyed_and_leaves_its_neighbour_alone(model):
    alone = ids(model.submit(PROMPT, max_tokens=4, seed=1, ignore_eos=True))
    script = Script([300, None, 7, 301])
    constrained = model.submit(PROMPT, max_tokens=4, constraint=script, ignore_eos=True, top_k=3)
    neighbour = model.submit(PROMPT, max_tokens=4, seed=1, ignore_eos=True)
    first, _, *rest = ids(constrained)
    assert (first, *rest) == (300, 7, 301)
    assert ids(neighbour) == alone


def test_a_failing_constraint_fails_only_its_request(model):
    with pytest.raises(EngineError, match="allows no token"):
        ids(model.submit(PROMPT, constraint=Script([300, -1])))
    assert len(ids(model.submit(PROMPT, max_tokens=1, **GREEDY))) == 1


def test_biases_and_penalties_shift_each_sample(model):
    logits = model.logits(PROMPT)[-1]
    bias = {token: 60 - 0.3 * token - logits[token].item() for token in (10, 11, 12)}
    penalties = {"presence_penalty": 1.5, "frequency_penalty": 2}
    sampled = ids(model.submit(PROMPT, max_tokens=8, logit_bias=bias, **penalties, **GREEDY))
    rows = model.logits(PROMPT + sampled[:-1], chunk=8)[len(PROMPT) - 1 :]
    for count, (row, token) in enumerate(zip(rows, sampled, strict=True)):
        seen = Counter(sampled[:count])
        edited = {t: row[t].item() + b - 1.5 * (t in seen) - 2 * seen[t] for t, b in bias.items()}
        assert edited[token] > max(edited.values()) - 0.2
    assert len(set(sampled)) > 1


def test_a_prompt_is_scored_across_chunks_and_slices(model):
    prompt = [7 + position * position % 300 for position in range(260)]
    generation = model.submit(prompt, max_tokens=1, prompt_logprobs=2, **GREEDY)
    ids(generation)
    expected = model.logits(prompt).log_softmax(1)[:-1]
    assert [score.id for score in generation.prompt_scores] == prompt[1:]
    for score, row in zip(generation.prompt_scores, expected, strict=True):
        assert score.logprob == pytest.approx(row[score.id].item(), abs=1e-3)
        assert [value for _, value in score.alternatives] == pytest.approx(
            row.topk(2).values.tolist(), abs=1e-3
        )


@pytest.mark.parametrize(
    "options",
    [
        {"logit_bias": {10**6: 1}},
        {"logit_bias": {"7": 1}},
        {"logit_bias": {7: math.nan}},
        {"presence_penalty": 3},
        {"prompt_logprobs": 21},
    ],
)
def test_a_bad_logits_option_is_refused_by_name(model, options):
    with pytest.raises(RequestError, match=next(iter(options))):
        model.submit(PROMPT, **options)


def test_totals_count_tokens_and_all_is_returned(model):
    before = model.stats()
    ids(model.submit(PROMPT, max_tokens=3, **GREEDY))
    after = model.stats()
    assert after.prefilled_tokens - before.prefilled_tokens == len(PROMPT)
    assert after.sampled_tokens - before.sampled_tokens == 3
    assert (after.used_slots, after.waiting, after.used_pages) == (0, 0, 0)
