"""A real model behind its engine, with the logits of what the prefix cache did not have."""

import random
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import torch

from support.golden import agreement
from support.waiting import eventually


def text(seed, length):
    return random.Random(seed).choices(range(256), k=length)


class Watched:
    """A model whose steps also show the test their logits."""

    def __init__(self, model):
        self.model, self.spans, self._logits = model, [], []
        self._step, model._stage.step = model._stage.step, self._watch

    def _watch(self, batch, **options):
        self.spans += batch
        batch = [replace(span, wants_logits=True, skips_decoder=False) for span in batch]
        future = self._step(batch, **options)

        @cache
        def wait():
            results = future.wait()
            self._logits += [each.logits for each in results]
            return [replace(each, logits=None) for each in results]

        return replace(future, wait=wait)

    def ask(self, prompt, count=1):
        """The logits of what the cache did not have, the reply, and the pages that it restored."""
        self.spans, self._logits = [], []
        generation = self.model.submit(prompt, max_tokens=count, temperature=0, ignore_eos=True)
        reply = [token.id for token in generation]
        restore = self.spans[0].restore
        return SimpleNamespace(
            logits=torch.cat(self._logits),
            reply=reply,
            cached=generation.cached_tokens,
            restored=sum(len(each.pages) for each in restore.contents) if restore else 0,
        )

    def cold(self, tokens):
        self.model._stage.step = self._step
        logits = self.model.logits(tokens)
        self.model._stage.step = self._watch
        return logits

    def empty_the_pool(self):
        """A prompt takes all of its pages as it is admitted."""
        self.spans = []
        with self.model.submit(text("filler", self.model.ctx - 1)) as filler:
            eventually(lambda: self.spans)
        list(filler)
        self.ask([5])


def agree(logits, expected, limits):
    return agreement(logits, expected, logits.argmax(1) == expected.argmax(1)).within(limits)
