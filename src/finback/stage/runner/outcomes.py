"""What each slot's last span came to, kept on the device for the span that runs ahead of it.

The *outcomes* are i32 [slots + 1, OUTCOME_COLUMNS]: for each slot its last sampled token, minus the
number of its rejected drafts, and its proposal. The extra slot takes what padding samples.

A span that runs ahead is uploaded with zeros for its unknown tokens and with its optimistic
positions. Adding cells of the outcomes to those words then completes both in one kernel.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from finback.core.batch import LAST_PROPOSED, LAST_SAMPLED, MAX_DRAFTS, Batch, Span, SpanResult
from finback.core.placement import Capacity
from finback.core.sampling import Sampling
from finback.stage.lane import Lane
from finback.stage.runner.footprint import OUTCOME_COLUMNS
from finback.stage.runner.inputs import Inputs, on_device

TOKEN, SHIFT, PROPOSAL = range(3)  # the first column of each part


def outcomes_shape(capacity: Capacity) -> tuple[int, int]:
    return capacity.slots + 1, OUTCOME_COLUMNS


def record_on_host(outcomes: NDArray[np.int32], span: Span, result: SpanResult) -> None:
    """Write the row that a head in another process has written for a span."""
    row = outcomes[span.slot]
    row[:] = 0  # after a failed sample the engine discards the next step, so any token will do
    if result.tokens:
        row[TOKEN], row[SHIFT] = result.tokens[-1].id, len(result.tokens) - span.num_samples
        row[PROPOSAL : PROPOSAL + len(result.proposal)] = result.proposal


@dataclass(frozen=True)
class Acceptance:
    """The verdict on a step's drafts. Each tensor is i32 [the spans that sample]."""

    accepted: Tensor  # how many of its drafts hold
    last_samples: Tensor  # the index, among the step's samples, of the last that counts


class Outcomes:
    """The table that a lane's stages share. Its methods expect the lane to be current."""

    def __init__(self, capacity: Capacity, lane: Lane) -> None:
        self.table = lane.shared_buffer("outcomes", outcomes_shape(capacity), torch.int32)

    def complete(self, batch: Batch, inputs: Inputs, table: Tensor | None) -> None:
        """Fill in the uploaded spans that run ahead, from `table` if another lane has the head."""
        if pairs := _additions(batch, inputs):
            words, cells = on_device(np.array(pairs, np.int32).T.copy(), self.table.device)
            source = self.table if table is None else table
            inputs.words.index_add_(0, words, source.view(-1).index_select(0, cells))

    def record_tokens(self, inputs: Inputs, sampled: Tensor) -> None:
        """Keep the tokens of the spans without drafts. A CUDA graph can capture this."""
        # A failed sample is -1, and the step already launched after it must index nothing by that.
        self.table[:, TOKEN].index_copy_(0, inputs.sample_slots.long(), sampled.clamp(min=0))

    def record_acceptance(self, batch: Batch, inputs: Inputs, sampled: Tensor) -> Acceptance:
        """Accept each span's leading drafts that were sampled in their place, and record that."""
        words = on_device(_comparisons(batch), self.table.device)
        slots, firsts, drafts = words[:, :3].unbind(1)
        samples_at, drafts_at, real = words[:, 3:].view(len(words), 3, MAX_DRAFTS).unbind(1)
        matches = (sampled[samples_at] == inputs.tokens[drafts_at]) * real
        accepted = matches.cumprod(1, dtype=torch.int32).sum(1, dtype=torch.int32)
        last_samples = firsts + accepted
        tokens = sampled[last_samples].clamp(min=0)
        self.table[slots, :PROPOSAL] = torch.stack([tokens, accepted - drafts], dim=1)
        return Acceptance(accepted, last_samples)

    def rehearse(self) -> None:
        """Load these kernels on the spare slot, since loading one waits for the whole device."""
        spare, tokens = len(self.table) - 1, (LAST_SAMPLED, LAST_PROPOSED)
        batch = [Span(slot=spare, start=0, tokens=tokens, pages=(), sampling=Sampling(), drafts=1)]
        inputs = Inputs.empty(len(tokens), len(tokens), self.table.device)
        inputs.upload(batch, spare_slot=spare)
        self.complete(batch, inputs, None)
        self.record_acceptance(batch, inputs, inputs.tokens)

    def record_proposals(self, slots: Tensor, proposals: Tensor) -> None:
        self.table[slots, PROPOSAL : PROPOSAL + proposals.shape[1]] = proposals


def _additions(batch: Batch, inputs: Inputs) -> list[tuple[int, int]]:
    """Each word of the inputs that is incomplete, with the cell of the outcomes that it lacks."""
    tokens, places, samples = (
        int(view.storage_offset())
        for view in (inputs.tokens, inputs.places, inputs.sample_integers)
    )
    pairs, token, sample = [], 0, 0
    for span in batch:
        row = span.slot * OUTCOME_COLUMNS
        if span.runs_ahead:
            pairs.append((tokens + token, row + TOKEN))
            for index, draft in enumerate(span.drafted):
                if draft == LAST_PROPOSED:
                    pairs.append((tokens + token + 1 + index, row + PROPOSAL + index))
        if span.rewinds:
            for index in range(len(span.tokens)):
                place = places + 4 * (token + index)
                positions = (place, place + 2, place + 3, samples + 4 * (sample + index) + 1)
                pairs += [(word, row + SHIFT) for word in positions]
        token += len(span.tokens)
        sample += span.num_samples
    return pairs


def _comparisons(batch: Batch) -> NDArray[np.int32]:
    """A row for each span that samples.

    It holds the span's slot, its first sample and its number of drafts. Then come `MAX_DRAFTS`
    samples, the tokens to compare them with, and whether each of those is a draft at all.
    """
    rows, stop, sample = [], 0, 0
    for span in batch:
        stop += len(span.tokens)
        if span.sampling:
            unused = [0] * (MAX_DRAFTS - span.drafts)
            samples = [*range(sample, sample + span.drafts), *unused]
            drafts = [*range(stop - span.drafts, stop), *unused]
            real = [1] * span.drafts + unused
            rows.append([span.slot, sample, span.drafts, *samples, *drafts, *real])
            sample += span.num_samples
    return np.array(rows, np.int32)
