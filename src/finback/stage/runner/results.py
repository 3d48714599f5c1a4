"""A launched step, and how its results reach the host without stalling the next one."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from finback.core.batch import Batch, Span, SpanResult
from finback.core.sampling import Token
from finback.model.forward import HiddenStates
from finback.stage.interface import StepFuture
from finback.stage.lane import Lane
from finback.stage.runner.inputs import on_device
from finback.stage.runner.logits import Logprobs, to_host

LOGIT_TOKENS = 128  # whose logits are on the device at a time


@dataclass(frozen=True)
class Outputs:
    """What a step leaves on the device."""

    hidden: HiddenStates
    logits: Tensor | None = None  # f32 [samples, vocab]
    tokens: Tensor | None = None  # i32 [samples]
    accepted: Tensor | None = None  # i32 [the spans that sample], if any has drafts
    proposals: Tensor | None = None  # i32 [at least the spans that propose, drafts]


def headless_step(batch: Batch, hidden: HiddenStates, lane: Lane) -> StepFuture:
    """The future of a step before the head, whose only product is its hidden states."""
    done, spans = lane.mark(), len(batch)

    def wait() -> list[SpanResult]:
        if done is not None:
            done.synchronize()
        return [SpanResult()] * spans

    return StepFuture(wait, done=partial(_reached, done), output=hidden)


class FinalStep:
    """The results of a step with the head, on their way to the host.

    The copies are queued at once, before a later step can overwrite the outputs.
    """

    def __init__(
        self, batch: Batch, outputs: Outputs, head: Callable[[HiddenStates], Tensor], lane: Lane
    ) -> None:
        self._batch = batch
        self._tokens = None if outputs.tokens is None else to_host(outputs.tokens)
        self._accepted = None if outputs.accepted is None else to_host(outputs.accepted)
        self._proposals = None if outputs.proposals is None else to_host(outputs.proposals)
        self._sampled: Logprobs | None = None
        if any(span.sampling and span.sampling.logprobs is not None for span in batch):
            assert outputs.logits is not None
            assert outputs.tokens is not None
            self._sampled = Logprobs.of(outputs.logits, outputs.tokens)
        self._logits: dict[int, Tensor] = {}  # by slot
        self._scores: dict[int, list[Logprobs]] = {}
        first = 0
        for span in batch:
            if span.wants_logits or span.scoring:
                self._read_positions(span, outputs.hidden.values[first:], head)
            first += len(span.tokens)
        self._done = lane.mark()

    def done(self) -> bool:
        return _reached(self._done)

    def result(self) -> list[SpanResult]:
        if self._done is not None:
            self._done.synchronize()
        sampled = [] if self._tokens is None else self._tokens.tolist()
        proposals = iter([] if self._proposals is None else self._proposals.tolist())
        accepted = iter([] if self._accepted is None else self._accepted.tolist())
        results, first = [], 0
        for span in self._batch:
            scores = self._scored(span)
            kept = range(first, first + 1 + next(accepted, 0)) if span.sampling else ()
            tokens = tuple(self._sampled_token(span, sample, sampled[sample]) for sample in kept)
            first += span.num_samples
            finite = all(map(_is_sound, (*scores, *tokens)))
            proposal = tuple(next(proposals, ())) if span.propose else ()
            logits = self._logits.get(span.slot)
            results.append(
                SpanResult(tokens if finite else (), logits, finite, scores, proposal=proposal)
            )
        return results

    def _read_positions(
        self, span: Span, hidden: Tensor, head: Callable[[HiddenStates], Tensor]
    ) -> None:
        """Compute the logits or the scores of all of a span's positions, as it asks."""

        def logits(num_tokens: int) -> Iterator[Tensor]:
            return (head(HiddenStates(part)) for part in hidden[:num_tokens].split(LOGIT_TOKENS))

        if span.wants_logits:
            self._logits[span.slot] = torch.cat([part.cpu() for part in logits(len(span.tokens))])
        if span.scoring and span.scoring.targets:
            targets = on_device(np.array(span.scoring.targets, np.int64), hidden.device)
            slices = map(Logprobs.of, logits(len(targets)), targets.split(LOGIT_TOKENS))
            self._scores[span.slot] = list(slices)

    def _sampled_token(self, span: Span, sample: int, token: int) -> Token:
        if self._sampled is None or span.sampling is None or span.sampling.logprobs is None:
            return Token(token)
        return self._sampled.describe(sample, token, span.sampling.logprobs)

    def _scored(self, span: Span) -> tuple[Token, ...]:
        if span.scoring is None:
            return ()
        slices, alternatives = self._scores.get(span.slot, []), span.scoring.alternatives
        return tuple(
            slices[row // LOGIT_TOKENS].describe(row % LOGIT_TOKENS, target, alternatives)
            for row, target in enumerate(span.scoring.targets)
        )


def _reached(event: torch.cuda.Event | None) -> bool:
    return event is None or event.query()


def _is_sound(token: Token) -> bool:
    return token.id >= 0 and math.isfinite(token.logprob or 0)
