"""A request on the engine's thread: how a step's results reach its sequence and its reader."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from finback.core.batch import Span, SpanResult
from finback.core.errors import EngineError
from finback.engine.generation import FinishReason, Generation
from finback.engine.sequence import Sequence
from finback.engine.steering import Steerer

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(eq=False, kw_only=True)
class Request:
    sequence: Sequence
    generation: Generation
    eos: int | None = None
    steerer: Steerer | None = None
    logits: list[Tensor] = field(default_factory=list)  # one for each span, if they were wanted
    losses: int = 0  # of a worker that was running it, since its last token


def report_reuse(request: Request) -> None:
    generation, trail = request.generation, request.sequence.trail
    if trail:
        generation.cached_tokens = trail.cached_tokens
        if trail.departure:
            generation.departure = trail.departure.position
            generation.cached_instead = trail.departure.instead


def deliver(
    request: Request, span: Span, result: SpanResult, now: float
) -> FinishReason | EngineError | None:
    """Hand one span's result to its request, and say whether that ends it."""
    sequence = request.sequence
    if not result.finite:
        return EngineError(
            f"The model's logits at position {span.end - 1} are NaN or infinite. "
            "Its weights may be damaged."
        )
    if result.logits is not None:
        if span.start == 0:  # a preempted sequence starts over
            request.logits.clear()
        request.logits.append(result.logits)
        return "length" if span.end == sequence.limit else None
    if span.scoring:
        request.generation.prompt_scores[span.start :] = result.scores
    for token in result.tokens:
        if (
            sequence.logits_edit != span.logits_edit
        ):  # the rest were drawn under a mask that has changed
            return None
        sequence.accept(token.id)
        request.losses, sequence.solitary = 0, False
        request.generation.sampled_at.append(now)
        if token.id == request.eos:
            return "stop"
        request.generation.put(token)
        if len(sequence.tokens) == sequence.limit:
            return "length"
        if request.steerer and request.steerer.follows_tokens:
            try:
                request.steerer.advance(token.id)
                sequence.logits_edit = request.steerer.logits_edit()
            except Exception as error:  # the caller's own code, which must not stop the others
                return EngineError(f"The constraint on the output failed: {error}")
        if sequence.outlook:
            sequence.outlook.saw(token.id, steady=sequence.logits_edit == span.logits_edit)
    if sequence.outlook and result.proposal:
        sequence.outlook.take(result.proposal)
    return None
