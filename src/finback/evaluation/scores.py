"""A text's perplexity under a model, and the model's distance from a baseline.

The two models are never loaded together. The baseline's log-probabilities of the whole vocabulary
wait in a file, as f16. The other's are rounded alike, so a model's distance from itself is zero.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from typing import IO

import torch
from torch import Tensor

from finback.api import Model
from finback.api.private import read_logits
from finback.core.errors import EngineError
from finback.core.progress import Progress
from finback.evaluation.corpus import Corpus

STEP_TOKENS = 256  # whose logits come to the host at once: 126 MiB for the real vocabulary
ROWS = 16  # of logits that are widened at once
STORED = torch.float16

_Measure = Callable[[int, Tensor], Tensor]
"""From a token's place in the text and the next rows' log-probabilities to figures [rows, n]."""


@dataclass(frozen=True)
class Distance:
    """A model beside a baseline, as means over a text's tokens."""

    perplexity: float
    kl_mean: float  # KL(baseline ‖ model), in nats
    top1_agreement: float


def perplexity(model: Model, corpus: Corpus, progress: Progress) -> float:
    """Score a text on the model's own device, in steps as large as a prompt's."""
    total = 0.0
    for _, prompt in _prompts(model, corpus, progress):
        with model.submit(prompt, max_tokens=1, prompt_logprobs=0) as generation:
            list(generation)  # the scores are whole once it has ended
        total += math.fsum(score.logprob or 0.0 for score in generation.prompt_scores)
    return _perplexity_of(total / corpus.tokens)


def baseline_bytes(tokens: int, vocab: int) -> int:
    """The size of the file that `record_baseline` writes."""
    return tokens * vocab * STORED.itemsize


def record_baseline(model: Model, corpus: Corpus, file: IO[bytes], progress: Progress) -> float:
    """Write a model's log-probabilities for `distance`, and return its perplexity."""

    def record(place: int, logprobs: Tensor) -> Tensor:
        file.seek(baseline_bytes(place, logprobs.shape[1]))
        file.write(_rounded(logprobs).numpy().data)
        return logprobs[:, :0]

    return _perplexity_of(_means(model, corpus, record, progress)[0])


def distance(model: Model, corpus: Corpus, file: IO[bytes], progress: Progress) -> Distance:
    """Compare a model with the baseline that `file` has for the same corpus and context."""

    def compare(place: int, logprobs: Tensor) -> Tensor:
        ours = _rounded(logprobs)
        file.seek(baseline_bytes(place, logprobs.shape[1]))
        stored = torch.frombuffer(bytearray(file.read(ours.nbytes)), dtype=STORED).view_as(ours)
        p, q = stored.double().log_softmax(1), ours.double().log_softmax(1)
        return torch.stack([(p.exp() * (p - q)).sum(1), p.argmax(1) == q.argmax(1)], dim=1)

    logprob, kl_mean, top1_agreement = _means(model, corpus, compare, progress)
    return Distance(_perplexity_of(logprob), kl_mean, top1_agreement)


def _means(model: Model, corpus: Corpus, measure: _Measure, progress: Progress) -> list[float]:
    """The mean log-probability of the text's tokens, then the mean of each figure of `measure`."""
    prompts = _prompts(model, corpus, progress)
    total = reduce(torch.add, (_sums(model, prompt, place, measure) for place, prompt in prompts))
    return [float(each) / corpus.tokens for each in total]


def _sums(model: Model, prompt: list[int], place: int, measure: _Measure) -> Tensor:
    targets = torch.tensor(prompt[1:], device="cpu")[:, None]
    sums: list[Tensor] = []

    def read(start: int, logits: Tensor) -> None:
        if start == 0:  # a prompt starts over if a worker is lost
            sums.clear()
        for rows in logits.split(ROWS):
            if not rows.isfinite().all():
                raise EngineError("they are NaN or infinite. The weights may be damaged.")
            logprobs = rows.log_softmax(1)
            chosen = logprobs.gather(1, targets[start : start + len(rows)]).double()
            sums.append(torch.cat([chosen, measure(place + start, logprobs)], dim=1).sum(0))
            start += len(rows)

    read_logits(model, prompt[:-1], STEP_TOKENS, read)
    return torch.stack(sums).sum(0)


def _prompts(model: Model, corpus: Corpus, progress: Progress) -> Iterator[tuple[int, list[int]]]:
    """Each prompt, with the number of the text's tokens that come before it."""
    place = 0
    for prompt in corpus.prompts(model.ctx):
        progress(f"Scoring with {model.name}", place, corpus.tokens)
        yield place, prompt
        place += len(prompt) - 1


def _perplexity_of(mean_logprob: float) -> float:
    try:
        return math.exp(-mean_logprob)
    except OverflowError:
        raise EngineError("The perplexity overflows. The weights may be damaged.") from None


def _rounded(logprobs: Tensor) -> Tensor:
    return logprobs.clamp(min=torch.finfo(STORED).min).to(STORED)
