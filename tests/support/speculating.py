"""Drafters that know the answer, and are right as often as a test wants."""

import random

from benchmarks.internals import Steered, speculate
from finback.core.batch import MAX_DRAFTS

ACCURACIES = {"right": 1.0, "wrong": 0.0, "random": 0.6}


def blurred(truth, accuracy, vocab, rng):
    return [token if rng.random() < accuracy else (token + 1) % vocab for token in truth]


class Oracle:
    """`texts` are whole sequences, prompt and answer. It is wrong at fixed positions."""

    def __init__(self, tokens, texts, accuracy, vocab):
        truth = next(text for text in texts if text[: len(tokens)] == tokens)
        self._tokens = tokens
        self._text = blurred(truth, accuracy, vocab, random.Random(len(tokens)))

    def draft(self, count):
        return self._text[len(self._tokens) :][:count]


def knowing(texts, accuracy, vocab, forced=MAX_DRAFTS, **settings):
    return Steered(
        host_drafter=lambda tokens: Oracle(tokens, texts, accuracy, vocab),
        forced=forced,
        **settings,
    )


def check_every_drafter(model, prompt, count, **options):
    """Tokens and log-probabilities are those of plain decoding. Returns them."""

    def answer(speculation):
        speculate(model, speculation)
        before = model.stats()
        tokens = list(model.submit(prompt, max_tokens=count, ignore_eos=True, **options))
        after = model.stats()
        drafted = after.drafted_tokens - before.drafted_tokens
        return tokens, drafted, after.accepted_tokens - before.accepted_tokens

    plain, *counts = answer(None)
    assert (len(plain), counts) == (count, [0, 0])
    text, vocab = prompt + [token.id for token in plain], len(model.vocabulary.tokens)
    for name, accuracy in ACCURACIES.items():
        tokens, drafted, accepted = answer(knowing([text], accuracy, vocab))
        assert tokens == plain, name
        assert drafted >= count // 2
        assert (accepted > 0, accepted == drafted) == (name != "wrong", name == "right")
    return plain
