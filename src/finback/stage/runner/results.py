"""A launched step, and how its results reach the host without stalling the next one."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import takewhile

import torch
from torch import Tensor

from finback.core.batch import Batch, Span, SpanResult
from finback.core.sampling import Token
from finback.model.forward import HiddenStates
from finback.stage.lane import Lane
from finback.stage.runner.logits import Likelihoods, to_host

LOGIT_ROWS = 128  # of a span's logits on the device at a time


@dataclass(frozen=True)
class Outputs:
    """What a step leaves on the device."""

    hidden: HiddenStates
    logits: Tensor | None = None  # f32 [draws, vocab]
    tokens: Tensor | None = None  # i32 [draws]
    proposals: Tensor | None = None  # i32 [at least the spans that propose, drafts]


class HandedStep:
    """A step of a stage before the head."""

    def __init__(self, batch: Batch, hidden: HiddenStates, lane: Lane) -> None:
        self.hidden = hidden
        self._spans = len(batch)
        self._done = lane.mark()

    def result(self) -> list[SpanResult]:
        if self._done is not None:
            self._done.synchronize()
        return [SpanResult()] * self._spans


class FinalStep:
    """Queues its copies to the host at once, before a later step can overwrite the outputs."""

    hidden = None

    def __init__(
        self, batch: Batch, outputs: Outputs, head: Callable[[HiddenStates], Tensor], lane: Lane
    ) -> None:
        self._batch = batch
        self._tokens = None if outputs.tokens is None else to_host(outputs.tokens)
        self._proposals = None if outputs.proposals is None else to_host(outputs.proposals)
        self._drawn: Likelihoods | None = None
        if any(span.sampling and span.sampling.logprobs is not None for span in batch):
            assert outputs.logits is not None
            assert outputs.tokens is not None
            self._drawn = Likelihoods.of(outputs.logits, outputs.tokens)
        self._logits: dict[int, Tensor] = {}  # by slot
        self._scores: dict[int, list[Likelihoods]] = {}
        row = 0
        for span in batch:
            if span.wants_logits or span.scoring:
                self._read_positions(span, outputs.hidden.values[row:], head)
            row += len(span.tokens)
        self._done = lane.mark()

    def result(self) -> list[SpanResult]:
        if self._done is not None:
            self._done.synchronize()
        drawn = [] if self._tokens is None else self._tokens.tolist()
        proposals = iter([] if self._proposals is None else self._proposals.tolist())
        results, first = [], 0
        for span in self._batch:
            scores = self._scored(span)
            tokens = self._verified(span, first, drawn[first : first + span.num_samples])
            first += span.num_samples
            finite = all(map(_is_sound, scores)) and bool(tokens) == bool(span.sampling)
            proposal = tuple(next(proposals, ())) if span.propose else ()
            logits = self._logits.get(span.slot)
            results.append(
                SpanResult(tokens if finite else (), logits, finite, scores, proposal=proposal)
            )
        return results

    def _verified(self, span: Span, first: int, drawn: list[int]) -> tuple[Token, ...]:
        """Short of a failed draw. If that is not the first, the next step will meet it again."""
        kept = enumerate(drawn[: span.accepted(drawn) + 1], start=first)
        return tuple(takewhile(_is_sound, (self._drawn_token(span, *each) for each in kept)))

    def _read_positions(
        self, span: Span, hidden: Tensor, head: Callable[[HiddenStates], Tensor]
    ) -> None:
        def logits(rows: int) -> Iterator[Tensor]:
            return (head(HiddenStates(part)) for part in hidden[:rows].split(LOGIT_ROWS))

        if span.wants_logits:
            self._logits[span.slot] = torch.cat([part.cpu() for part in logits(len(span.tokens))])
        if span.scoring and span.scoring.targets:
            targets = torch.tensor(span.scoring.targets, device=hidden.device)
            slices = map(Likelihoods.of, logits(len(targets)), targets.split(LOGIT_ROWS))
            self._scores[span.slot] = list(slices)

    def _drawn_token(self, span: Span, draw: int, token: int) -> Token:
        if self._drawn is None or span.sampling is None or span.sampling.logprobs is None:
            return Token(token)
        return self._drawn.describe(draw, token, span.sampling.logprobs)

    def _scored(self, span: Span) -> tuple[Token, ...]:
        if span.scoring is None:
            return ()
        slices, alternatives = self._scores.get(span.slot, []), span.scoring.alternatives
        return tuple(
            slices[row // LOGIT_ROWS].describe(row % LOGIT_ROWS, target, alternatives)
            for row, target in enumerate(span.scoring.targets)
        )


def _is_sound(token: Token) -> bool:
    return token.id >= 0 and math.isfinite(token.logprob or 0)
