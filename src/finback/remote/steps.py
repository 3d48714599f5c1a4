"""Steps and their results as frames, and back. What arrives is checked against the model."""

from dataclasses import replace

import torch
from torch import Tensor

from finback.core.batch import MAX_DRAFTS, Batch, Span, SpanResult, without_restores
from finback.core.config import Config
from finback.core.errors import LinkError
from finback.core.sampling import MAX_LOGPROBS
from finback.model.forward import HiddenStates
from finback.remote.kv_transfer import KVCodec
from finback.remote.link import NO_PAYLOAD, Payload
from finback.remote.messages import Assignment, StepReply, StepRequest


class StepCodec:
    """Packs and unpacks steps at one end of one link.

    Both ends remember each slot's pages, so those cross only when they are new.
    """

    def __init__(self, config: Config, assignment: Assignment) -> None:
        self.kv = KVCodec(config, assignment)
        self._config = config
        self._capacity = assignment.capacity
        self._head = assignment.layer_range.head
        self._dtype = torch.float32 if assignment.activation_bits == 32 else torch.bfloat16
        self._pages: dict[int, tuple[int, ...]] = {}

    @property
    def max_payload_bytes(self) -> int:
        config = self._config
        step = 4 * self._capacity.chunk * max(config.hc_mult * config.hidden_size, config.vocab)
        return max(step, self.kv.layout.piece_bytes)

    def pack_step(self, batch: Batch, hidden: HiddenStates) -> tuple[StepRequest, Payload]:
        spans = []
        for span in without_restores(batch):  # they have gone ahead
            known = span.pages is self._pages.get(span.slot)
            self._pages[span.slot] = span.pages
            spans.append(replace(span, pages=()) if known else span)
        return StepRequest(spans=spans), _as_bytes(hidden.values.to(self._dtype))

    def unpack_step(self, request: StepRequest, payload: Payload) -> tuple[Batch, HiddenStates]:
        batch = []
        for span in request.spans:
            if not self._is_sound(span):
                raise LinkError(f"it sent a span outside the model's bounds, for slot {span.slot}")
            self.kv.check(span)
            pages = self._pages[span.slot] = span.pages or self._pages.get(span.slot, ())
            batch.append(replace(span, pages=pages))
        return batch, self._hidden(batch, payload)

    def pack_reply(
        self, results: list[SpanResult], hidden: HiddenStates | None
    ) -> tuple[StepReply, Payload]:
        reply = StepReply(
            results=[(each.tokens, each.finite, each.scores) for each in results],
            proposals={index: each.proposal for index, each in enumerate(results) if each.proposal},
        )
        if hidden:
            return reply, _as_bytes(hidden.values.to(self._dtype))
        logits = [each.logits for each in results if each.logits is not None]
        return reply, _as_bytes(torch.cat(logits)) if logits else NO_PAYLOAD

    def unpack_reply(
        self, batch: Batch, reply: StepReply, payload: Payload
    ) -> tuple[list[SpanResult], HiddenStates | None]:
        if len(reply.results) != len(batch):
            raise LinkError(f"it answered {len(batch)} spans with {len(reply.results)} results")
        if not batch:  # a piece of a restore
            return [], None
        if not self._head:
            return [SpanResult()] * len(batch), self._hidden(batch, payload)
        sizes = [len(span.tokens) for span in batch if span.wants_logits]
        shape = (sum(sizes), self._config.vocab)
        logits = iter(_as_tensor(payload, torch.float32, shape).split(sizes) if sizes else ())
        results = []
        for index, (tokens, finite, scores) in enumerate(reply.results):
            span, ids = batch[index], [token.id for token in tokens]
            proposal = reply.proposals.get(index, ())
            fitting = bool(ids) == bool(span.sampling and finite) and len(ids) <= span.num_samples
            verified = ids[:-1] == list(span.drafted[: len(ids) - 1]) if ids else True
            if not (fitting and verified and self._in_vocabulary([*ids, *proposal])):
                raise LinkError(f"its tokens do not answer the span of slot {span.slot}")
            wanted = next(logits) if span.wants_logits else None
            results.append(SpanResult(tokens, wanted, finite, scores, proposal=proposal))
        return results, None

    def _hidden(self, batch: Batch, payload: Payload) -> HiddenStates:
        shape = (
            sum(len(span.tokens) for span in batch),
            self._config.hc_mult,
            self._config.hidden_size,
        )
        return HiddenStates(_as_tensor(payload, self._dtype, shape).float())

    def _is_sound(self, span: Span) -> bool:
        """Whether a span's tokens and counts are in range. A stage checks positions and pages."""
        ids = list(span.tokens)
        if span.logits_edit:
            ids += span.logits_edit.bias
        if scoring := span.scoring:
            ids += scoring.targets
            if len(scoring.targets) > len(span.tokens) or scoring.alternatives > MAX_LOGPROBS:
                return False
        if not 0 <= span.drafts <= min(MAX_DRAFTS, max(len(span.tokens) - 1, 0)):
            return False
        return span.restore is None and self._in_vocabulary(ids)

    def _in_vocabulary(self, ids: list[int]) -> bool:
        return not ids or 0 <= min(ids) <= max(ids) < self._config.vocab


def _as_bytes(values: Tensor) -> Payload:
    return values.view(torch.uint8).numpy().reshape(-1)


def _as_tensor(payload: Payload, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    if not len(payload) or len(payload) != dtype.itemsize * torch.Size(shape).numel():
        raise LinkError(f"it sent {len(payload):,} bytes for a tensor of shape {list(shape)}")
    return torch.from_numpy(payload.reshape(*shape[:-1], -1)).view(dtype)
