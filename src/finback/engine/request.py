"""A request on the engine's thread: how a step's results reach its sequence and its reader."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from finback.core.batch import Span, SpanResult
from finback.core.errors import EngineError
from finback.engine.generation import FinishReason, Generation
from finback.engine.logits_processor import LogitsProcessor
from finback.engine.sequence import Sequence

if TYPE_CHECKING:
    from torch import Tensor

LogitsReader = Callable[[int, "Tensor"], None]
"""Takes a span's start and its logits, on the engine's thread. A sequence may start over from 0."""


@dataclass(eq=False, kw_only=True)
class Request:
    """Ties a `Sequence`, which the scheduler plans, to the `Generation` that its caller reads."""

    sequence: Sequence
    generation: Generation
    stop_tokens: frozenset[int] = frozenset()  # each ends the answer, and is not part of it
    logits_processor: LogitsProcessor | None = None
    read_logits: LogitsReader | None = None  # for a sequence that samples nothing
    losses: int = 0  # workers lost while they ran this request, since its last token


def report_reuse(request: Request) -> None:
    """Tell the request's generation what the prefix cache had of its prompt."""
    generation, cache_handle = request.generation, request.sequence.cache_handle
    if cache_handle:
        generation.cached_tokens = cache_handle.cached_tokens
        if cache_handle.divergence:
            generation.departure = cache_handle.divergence.position
            generation.cached_instead = cache_handle.divergence.instead


def deliver(
    request: Request, span: Span, result: SpanResult, now: float
) -> FinishReason | EngineError | None:
    """Hand one span's result to its request. Returns how the request ends, or None to go on."""
    sequence = request.sequence
    if not result.finite:
        return EngineError(
            f"The model's logits at position {span.end - 1} are NaN or infinite. "
            "Its weights may be damaged."
        )
    if result.logits is not None:
        assert request.read_logits is not None
        try:
            request.read_logits(span.start, result.logits)
        except Exception as error:  # the caller's own code, which must not stop the others
            return EngineError(f"The logits from position {span.start} could not be used: {error}")
        return "length" if span.end == sequence.limit else None
    if span.scoring:
        request.generation.prompt_scores[span.start :] = result.scores
    edit = sequence.logits_edit  # the span's own, whether it came with the span or late
    for token in result.tokens:
        if sequence.logits_edit != edit:
            # The remaining tokens were sampled under a mask or a bias that no longer applies.
            return None
        sequence.accept(token.id)
        request.losses, sequence.solitary = 0, False
        request.generation.sampled_at.append(now)
        if token.id in request.stop_tokens:
            return "stop"
        request.generation.put(token)
        if len(sequence.tokens) == sequence.limit:
            return "length"
        if request.logits_processor and request.logits_processor.follows_tokens:
            try:
                request.logits_processor.advance(token.id)
                sequence.logits_edit = request.logits_processor.logits_edit()
            except Exception as error:  # the caller's own code, which must not stop the others
                return EngineError(f"The constraint on the output failed: {error}")
            # Past `min_tokens`, steps may run ahead freely again.
            sequence.edit_follows_tokens = request.logits_processor.follows_tokens
        if sequence.draft_state:
            sequence.draft_state.observe(token.id, same_edit=sequence.logits_edit == edit)
    if sequence.draft_state and result.proposal:
        sequence.draft_state.set_proposal(result.proposal)
    return None
