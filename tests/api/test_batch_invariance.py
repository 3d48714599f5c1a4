"""A request's answer does not depend on who else is decoding, through the real engine."""

import itertools

import pytest
import torch

import finback
from finback.core.sampling import MAX_LOGPROBS
from finback.stage.local import LocalStage
from finback.stage.runner.logits import Logprobs
from support.marks import long
from support.speculating import Steered, knowing, speculate
from support.stages import CPU, GPU, text

OTHERS = 31
CTX, CHUNK = 4096, 128
OPTIONS = {"ignore_eos": True, "logprobs": 5}
# A small step, a padded prompt whose answer crosses a page, and a prompt of two chunks.
REQUESTS = [
    (text(11, seed=100), {"temperature": 0}),
    (text(123, seed=101), {"seed": 3, "top_p": 0.9}),
    (text(135, seed=102), {"seed": 4, "presence_penalty": 0.5}),
]


@pytest.fixture(scope="module", params=[CPU, GPU])
def model(request, mini_q2):
    sizes = {"ctx": CTX, "chunk": CHUNK, "max_streams": OTHERS + 1}
    with finback.load(mini_q2, devices=[request.param], **sizes) as model:
        yield model


@pytest.fixture
def steps(monkeypatch):
    """The spans and the tokens of every step that is launched."""
    sizes, launch = [], LocalStage.launch

    def counted(stage, batch, *rest):
        sizes.append((len(batch), sum(len(span.tokens) for span in batch)))
        return launch(stage, batch, *rest)

    monkeypatch.setattr(LocalStage, "launch", counted)
    return sizes


class Guessing:
    """Drafts for the sequences whose answers nobody knows."""

    def draft(self, count):
        return text(count)


@pytest.mark.parametrize("drafting", [False, long(True)], ids=["plain", "drafts"])
def test_a_request_that_arrives_while_31_others_decode_gets_what_it_gets_alone(
    model, steps, drafting
):
    salts = map(f"{drafting} {{}}".format, itertools.count())  # so that none finds another's cache

    def answers():
        return [
            list(model.submit(prompt, max_tokens=8, cache_salt=next(salts), **OPTIONS, **options))
            for prompt, options in REQUESTS
        ]

    speculate(model, None)
    alone = answers()
    assert max(spans for spans, _ in steps) == 1

    if drafting:
        speculate(model, Steered(host_drafter=lambda _: Guessing(), forced=1))
    others = [model.submit(text(1 + n % 5, seed=n), seed=n, **OPTIONS) for n in range(OTHERS)]
    try:
        for other in others:
            next(other)
        if drafting:
            pairs = zip(REQUESTS, alone, strict=True)
            texts = [prompt + [token.id for token in answer] for (prompt, _), answer in pairs]
            speculate(model, knowing(texts, 0.6, len(model.vocabulary.tokens), forced=1))
        assert answers() == alone
        assert model.stats().used_slots == OTHERS
    finally:
        for other in others:
            other.cancel()
        for other in others:
            list(other)  # or the next test could see their last steps
    assert (OTHERS + 1, 64 if drafting else OTHERS + 1) in steps


@pytest.mark.parametrize("device", [CPU, GPU])
@pytest.mark.parametrize("vocab", [1000, 50003, 129280])
def test_log_probabilities_and_the_order_of_ties_do_not_depend_on_the_other_rows(device, vocab):
    logits = torch.randn(64, vocab, generator=torch.Generator().manual_seed(0), device="cpu")
    logits[:, -32:] = 5 + torch.arange(32, device="cpu") // 3  # also tied for the last place
    logits, tokens = logits.to(device), torch.arange(64, device=device)

    def described(first, stop):
        logprobs = Logprobs.of(logits[first:stop].clone(), tokens[first:stop])
        if device != "cpu":
            torch.cuda.synchronize(device)
        return [logprobs.describe(row, 0, MAX_LOGPROBS) for row in range(stop - first)]

    alone = [token for row in range(64) for token in described(row, row + 1)]
    for rows in (6, 9, 32, 64):
        assert described(0, rows) == alone[:rows]
    ids = [token - vocab for token, _ in alone[0].alternatives]
    assert ids[:5] == [-2, -1, -5, -4, -3]
