"""Driving a model and its drafter without a stage."""

from dataclasses import replace

import torch

from finback.core.batch import pages_for
from finback.core.pausable import finish
from finback.core.progress import no_progress
from finback.model.drafters.interface import Tips
from finback.model.drafters.weights import load_drafter
from finback.model.forward import HiddenStates
from finback.model.kv_cache import KVCache
from finback.ops.operands import PADDING_END, SamplingBatch, Step
from finback.ops.reference.backend import ReferenceOps
from finback.stage.loading.reader import open_reader
from finback.stage.loading.weights import load_transformer
from finback.weights.checkpoint import open_checkpoint
from finback.weights.drafters.opening import open_drafter
from support.stages import capacity_for, place_layers

CAPACITY = capacity_for(256, slots=3)


class Recording:
    """A backend that keeps what it is given to sample from."""

    def __init__(self, ops):
        self._ops, self.logits = ops, []

    def __getattr__(self, name):
        return getattr(self._ops, name)

    def sample(self, logits, sampling):
        self.logits.append(logits.clone())
        return self._ops.sample(logits, sampling)


def plain_reference(config, device):
    return ReferenceOps(config, device, roundings=False)


class Pair:
    """The drafter's windows start as NaN, so that reading a place that was not written shows."""

    def __init__(self, model, drafter, device="cpu", backend=plain_reference, layers=None):
        checkpoint, self.device = open_checkpoint(model), torch.device(device)
        self.config, roundings = checkpoint.config, backend is not plain_reference
        placement = place_layers(checkpoint, device, layers or range(self.config.layers))
        self.model = load_transformer(
            checkpoint,
            replace(placement, embedding=True),
            CAPACITY,
            backend(self.config, self.device),
            no_progress,
            roundings=roundings,
        )
        self.weights = open_drafter(drafter, checkpoint)
        config, blocks = self.weights.checkpoint.config, self.weights.design.layers
        self.ops = Recording(backend(config, self.device))
        self.kv_cache = KVCache(config, blocks, CAPACITY, self.device, roundings=roundings)
        borrowed = {"embedding": self.model.embedding, "output": self.model.head.output}
        with open_reader(self.device) as read:
            self.drafter = load_drafter(self.weights, self.ops, read, self.kv_cache, **borrowed)
        self.forget()

    def forget(self):
        for layer in self.kv_cache.layers.values():
            layer.window.fill_(torch.nan)

    def integers(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def step(self, spans, padding=0):
        """Spans are (slot, start, tokens)."""
        tokens = [token for _, _, some in spans for token in some]
        places = [
            (start + offset, slot, start, start + len(some))
            for slot, start, some in spans
            for offset in range(len(some))
        ]
        pages = self.integers(range(CAPACITY.pages)).view(-1, pages_for(CAPACITY.ctx))
        places += [(0, 0, 0, PADDING_END)] * padding
        return Step(self.integers(tokens + [0] * padding), self.integers(places), pages, 256)

    def embedded(self, step):
        shape = (len(step.tokens), self.config.hc_mult, self.config.hidden_size)
        hidden = HiddenStates(torch.empty(shape, device=self.device))
        self.model.embed(step.tokens, hidden)
        return hidden

    def run(self, spans, sampled=(), padding=0):
        """A step of the main model, observed. `sampled` has (index in the step, token) pairs."""
        step = self.step(spans, padding)
        hidden, tapped = finish(
            self.model.forward_by_layer(self.embedded(step), step, self.drafter.taps)
        )
        sampled = dict.fromkeys(range(len(step.tokens)), -1) | dict(sampled)
        self.drafter.observe(step, hidden, tapped, self.integers([*sampled.values()]))
        return hidden

    def tips(self, tips, temperature=0.0, seed=0):
        """Tips are (index in the step, slot, position, token)."""
        floats = torch.tensor([(temperature, 1, 0, 0)] * len(tips), device=self.device)
        sampling = SamplingBatch(self.integers([(0, 0, seed, 0)] * len(tips)), floats)
        return Tips(*map(self.integers, zip(*tips, strict=True)), sampling)

    def draft(self, hidden, tips, count=3, **options):
        """The drafts, and their logits as [sequences, count, vocab]."""
        self.ops.logits.clear()
        drafts = self.drafter.draft(hidden, self.tips(tips, **options), count)
        return drafts, torch.stack(self.ops.logits, dim=1)

    def after(self, tokens, slot=0, start=0, **options):
        """Runs all but the last token, which stands for the one sampled, and drafts."""
        *fed, last = tokens[start:]
        hidden = self.run([(slot, start, fed)], [(len(fed) - 1, last)])
        return self.draft(hidden, [(len(fed) - 1, slot, len(tokens) - 2, last)], **options)

    def windows(self):
        return torch.stack([layer.window for layer in self.kv_cache.layers.values()]).nan_to_num(0)
