"""Steps and their results as frames, and back. What arrives is checked against the model."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from finback.core.batch import (
    LAST_PROPOSED,
    MAX_DRAFTS,
    MAX_REPETITION_PENALTY,
    MIN_REPETITION_PENALTY,
    Batch,
    Span,
    SpanResult,
)
from finback.core.config import Config
from finback.core.errors import LinkError
from finback.core.placement import Capacity
from finback.core.sampling import MAX_LOGPROBS
from finback.core.span_bytes import pack_spans, unpack_spans
from finback.model.forward import HiddenStates
from finback.remote.hidden import HiddenCodec, as_bytes, as_tensor
from finback.remote.kv_transfer import KVCodec
from finback.remote.link import MAX_MESSAGE_BYTES, NO_PAYLOAD, Payload
from finback.remote.messages import Assignment, StepInput, StepReply, StepRequest
from finback.stage.pipeline.lane_stages import Shapes
from finback.stage.runner.footprint import OUTCOME_COLUMNS
from finback.stage.runner.outcomes import (
    PROPOSAL,
    SHIFT,
    TOKEN,
    outcomes_shape,
    record_on_host,
)


def shapes_between_nodes(capacity: Capacity) -> Shapes:
    return Shapes(outcomes_shape(capacity))


class StepCodec:
    """Packs and unpacks steps at one end of one link.

    Both ends remember each slot's pages, so those cross only when they are new.
    """

    def __init__(
        self, config: Config, assignment: Assignment, held: Capacity | None = None
    ) -> None:
        """Make a codec. `held` is what a worker has loaded for, perhaps more than is assigned."""
        self.kv = KVCodec(config, assignment)
        self._config = config
        self._capacity = assignment.capacity
        self._head = assignment.layer_range.head
        self._input, self._output = (
            HiddenCodec(config, cut, assignment)
            for cut in (assignment.layer_range.start, assignment.layer_range.stop)
        )
        self._pages: dict[int, tuple[int, ...]] = {}
        self.shapes = shapes_between_nodes(held or assignment.capacity)
        self._outcomes = np.zeros(self.shapes.outcomes, np.int32)  # as the worker's head has them

    @property
    def max_payload_bytes(self) -> int:
        widest = max(self._input.token_bytes, self._output.token_bytes, 4 * self._config.vocab)
        step = self._capacity.chunk * widest
        return max(step, self.kv.layout.piece_bytes, MAX_MESSAGE_BYTES)  # the last is for spans

    def pack_step(self, batch: Batch, *, background: bool) -> tuple[StepRequest, Payload]:
        spans = []
        for span in batch:
            known = span.pages is self._pages.get(span.slot)
            self._pages[span.slot] = span.pages
            sent = replace(span, pages=()) if known else span
            spans.append(sent if self._head else replace(sent, logits_edit=None, late_edit=None))
        payload = np.frombuffer(bytearray(pack_spans(spans)), np.uint8)
        return StepRequest(background=background), payload

    def unpack_step(self, payload: Payload) -> Batch:
        batch = []
        for span in unpack_spans(payload.tobytes()):
            if not self._is_sound(span):
                raise LinkError(f"it sent a span outside the model's bounds, for slot {span.slot}")
            self.kv.check(span)
            pages = self._pages[span.slot] = span.pages or self._pages.get(span.slot, ())
            batch.append(replace(span, pages=pages))
        return batch

    def pack_input(
        self, batch: Batch, hidden: HiddenStates, outcomes: Tensor | None
    ) -> tuple[StepInput, Payload]:
        """The rest of a step. For a worker with the head, this waits for the late edits."""
        edits, rows = {}, {}
        if self._head:
            edits = {span.slot: edit for span in batch if (edit := span.wait_for_edit())}
        elif outcomes is not None:
            rows = {span.slot: outcomes[span.slot].tolist() for span in batch if span.runs_ahead}
        return StepInput(edits=edits, outcomes=rows), self._input.pack(hidden)

    def blank_input(self, batch: Batch) -> tuple[StepInput, Payload]:
        """Zeros for a step whose inputs were lost. The worker runs it, and so stays in step."""
        return StepInput(), np.zeros(_num_tokens(batch) * self._input.token_bytes, np.uint8)

    def unpack_input(
        self, batch: Batch, message: StepInput, payload: Payload
    ) -> tuple[HiddenStates, Tensor | None]:
        """A step's hidden states and outcomes. The edits are checked, and stay in the message."""
        mask_bytes = math.ceil(self._config.vocab / 8)
        for edit in message.edits.values():
            masks = (edit.allowed, edit.repeated)
            fits = all(mask is None or len(mask) == mask_bytes for mask in masks)
            if not (fits and self._in_vocabulary(list(edit.bias))):
                raise LinkError("it sent a logits edit for another vocabulary")
            if not MIN_REPETITION_PENALTY <= edit.repetition_penalty <= MAX_REPETITION_PENALTY:
                raise LinkError(f"it sent a repetition penalty of {edit.repetition_penalty}")
        hidden = self._input.unpack(payload, _num_tokens(batch))
        if self._head:
            return hidden, None
        outcomes = np.zeros(self.shapes.outcomes, np.int32)
        for slot, row in message.outcomes.items():
            if not (0 <= slot < self._capacity.slots and self._is_outcome(row)):
                raise LinkError(f"it sent an outcome outside the model's bounds, for slot {slot}")
            outcomes[slot] = row
        return hidden, torch.from_numpy(outcomes)

    def pack_reply(
        self, results: list[SpanResult], hidden: HiddenStates | None, *, background: bool = False
    ) -> tuple[StepReply, Payload]:
        reply = StepReply(
            background=background,
            results=[(each.tokens, each.finite, each.scores) for each in results],
            proposals={index: each.proposal for index, each in enumerate(results) if each.proposal},
        )
        if hidden:
            return reply, self._output.pack(hidden)
        logits = [each.logits for each in results if each.logits is not None]
        return reply, as_bytes(torch.cat(logits)) if logits else NO_PAYLOAD

    def unpack_reply(
        self, batch: Batch, reply: StepReply, payload: Payload
    ) -> tuple[list[SpanResult], Tensor | None]:
        """A step's results, and its hidden states or after the head a copy of the outcomes."""
        if len(reply.results) != len(batch):
            raise LinkError(f"it answered {len(batch)} spans with {len(reply.results)} results")
        if not batch:  # a piece of a restore
            return [], None
        if not self._head:
            return [SpanResult()] * len(batch), self._output.unpack(
                payload, _num_tokens(batch)
            ).values
        sizes = [len(span.tokens) for span in batch if span.wants_logits]
        shape = (sum(sizes), self._config.vocab)
        logits = iter(as_tensor(payload, shape).split(sizes) if sizes else ())
        results = []
        for index, (tokens, finite, scores) in enumerate(reply.results):
            span, ids = batch[index], [token.id for token in tokens]
            proposal = reply.proposals.get(index, ())
            fitting = bool(ids) == bool(span.sampling and finite) and len(ids) <= span.num_samples
            pairs = zip(span.drafted, ids[:-1], strict=False)
            verified = all(draft in (token, LAST_PROPOSED) for draft, token in pairs)
            fitting = fitting and len(proposal) <= MAX_DRAFTS
            if not (fitting and verified and self._in_vocabulary([*ids, *proposal])):
                raise LinkError(f"its tokens do not answer the span of slot {span.slot}")
            wanted = next(logits) if span.wants_logits else None
            results.append(SpanResult(tokens, wanted, finite, scores, proposal=proposal))
            if span.sampling:
                record_on_host(self._outcomes, span, results[-1])
        return results, torch.from_numpy(self._outcomes.copy())

    def _is_sound(self, span: Span) -> bool:
        """Whether a span's tokens and counts are in range. A stage checks positions and pages."""
        ids = list(span.known_tokens)
        if scoring := span.scoring:
            ids += scoring.targets
            if len(scoring.targets) > len(span.tokens) or scoring.alternatives > MAX_LOGPROBS:
                return False
        if not 0 <= span.drafts <= min(MAX_DRAFTS, max(len(span.tokens) - 1, 0)):
            return False
        return self._in_vocabulary(ids)

    def _is_outcome(self, row: list[int]) -> bool:
        if len(row) != OUTCOME_COLUMNS:
            return False
        return -MAX_DRAFTS <= row[SHIFT] <= 0 and self._in_vocabulary([row[TOKEN], *row[PROPOSAL:]])

    def _in_vocabulary(self, ids: list[int]) -> bool:
        return not ids or 0 <= min(ids) <= max(ids) < self._config.vocab


def _num_tokens(batch: Batch) -> int:
    return sum(len(span.tokens) for span in batch)
