"""Runs a model drafter behind a stage's steps.

It observes every step, within the step's own graph. Drafting is a second graph, replayed only when
a span asks. That graph works out on the device which of the step's drafts were accepted, so the
host reads nothing in between.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from finback.core.batch import MAX_DRAFTS, MAX_GRAPH_TOKENS, MAX_PROPOSING, Batch
from finback.core.config import Config
from finback.core.placement import Capacity
from finback.model.drafters.interface import Drafter, Tips
from finback.model.forward import HiddenStates
from finback.ops.operands import SamplingBatch, Step
from finback.stage.runner.cuda_graphs import GraphRecorder, Segments
from finback.stage.runner.inputs import Inputs, fill_draw, send
from finback.stage.runner.results import Outputs

NO_DRAFT = -2  # equals no draw, not even a failed one
_WIDTHS = (4, MAX_DRAFTS + 1, 4, 4)  # words of each span, in the sections of a `_Round`


@dataclass(frozen=True)
class _Round:
    """Drafting for up to `spans` spans.

    Its words are, section by section: each span's first draw, slot and first drawing position;
    its drafts; and the two parts of its `SamplingBatch`.
    """

    spans: int
    words: Tensor
    segments: Segments | None = None
    proposals: Tensor | None = None  # that the segments write


class Proposer:
    """Its methods expect the lane to be current."""

    def __init__(
        self, drafter: Drafter, count: int, config: Config, capacity: Capacity, device: torch.device
    ) -> None:
        def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        self.taps = drafter.taps
        self._drafter = drafter
        self._count = count
        # A step's outputs are copied here, so that one graph can follow steps of every size.
        draws = max(capacity.slots, MAX_GRAPH_TOKENS)
        self._streams = zeros(draws, config.hc_mult, config.hidden_size, dtype=torch.float32)
        self._drawn = zeros(draws + MAX_DRAFTS + 1)
        self._offsets = torch.arange(MAX_DRAFTS + 1, dtype=torch.int32, device=device)
        self._no_draw = zeros(1) - 1
        most = min(capacity.slots, MAX_PROPOSING)
        sizes = sorted({min(2**power, most) for power in range(most.bit_length() + 1)})
        self._rounds = [_Round(spans, zeros(spans * sum(_WIDTHS))) for spans in sizes]

    def check(self, batch: Batch) -> None:
        asking = sum(span.propose for span in batch)
        draws = sum(span.num_samples for span in batch)
        if asking > self._rounds[-1].spans or (asking and draws > len(self._streams)):
            raise ValueError(f"a step of {draws} draws cannot propose for {asking} spans")

    def observe(self, step: Step, inputs: Inputs, outputs: Outputs, tapped: list[Tensor]) -> None:
        draws = self._no_draw
        if outputs.tokens is not None:
            draws = torch.cat([outputs.tokens, draws])
        self._drafter.observe(step, outputs.hidden, tapped, draws.index_select(0, inputs.row_draws))

    def propose(self, batch: Batch, inputs: Inputs, outputs: Outputs) -> Tensor:
        """i32 [at least the spans that ask, count], valid until the stage's next step."""
        assert outputs.tokens is not None
        asking, draws = sum(span.propose for span in batch), len(inputs.draw_rows)
        drafting = next(each for each in self._rounds if each.spans >= asking)
        self._drawn[:draws].copy_(outputs.tokens)
        torch.index_select(outputs.hidden.values, 0, inputs.draw_rows, out=self._streams[:draws])
        send(_words(batch, drafting.spans), drafting.words)
        if drafting.segments is None or drafting.proposals is None:
            return self._draft(drafting)
        for segment in drafting.segments:
            segment()
        return drafting.proposals

    def rehearse(self) -> None:
        """Draft for nothing but padding, which changes no state."""
        for drafting in self._rounds:
            send(_words([], drafting.spans), drafting.words)
            self._draft(drafting)

    def capture(self, recorder: GraphRecorder, stream: torch.cuda.Stream) -> None:
        """After the steps' graphs, whose outputs must outlast a replay of these."""
        for index, drafting in reversed(list(enumerate(self._rounds))):
            with torch.cuda.stream(stream), recorder.capturing() as segments:
                proposals = self._draft(drafting)
            self._rounds[index] = replace(drafting, segments=segments, proposals=proposals)

    def _draft(self, drafting: _Round) -> Tensor:
        spans = drafting.spans
        sections = drafting.words.split_with_sizes([spans * width for width in _WIDTHS])
        places, drafts, integers, floats = (section.view(spans, -1) for section in sections)
        firsts, slots, positions, _ = places.unbind(1)
        draws = self._drawn.index_select(0, (firsts[:, None] + self._offsets).flatten())
        matches = draws.view(spans, -1) == drafts  # as in `Span.accepted`
        accepted = matches.cumprod(1, dtype=torch.int32).sum(1, dtype=torch.int32)
        rows = firsts + accepted
        tokens = self._drawn.index_select(0, rows)
        options = SamplingBatch(integers, floats.view(torch.float32))
        tips = Tips(rows, slots, positions + accepted, tokens, options)
        return self._drafter.draft(HiddenStates(self._streams), tips, self._count)


def _words(batch: Batch, spans: int) -> np.ndarray:
    words = np.zeros(spans * sum(_WIDTHS), np.int32)
    sections = np.split(words, spans * np.cumsum(_WIDTHS[:-1]))
    places, drafts, integers, floats = (section.reshape(spans, -1) for section in sections)
    places[:, 2], drafts[:] = -1, NO_DRAFT
    first = row = 0
    for span in batch:
        if span.propose and span.sampling:
            places[row, :3] = first, span.slot, span.end - span.num_samples
            drafts[row, : span.drafts] = span.drafted
            fill_draw(span.sampling, 0, integers[row].view(np.uint32), floats[row].view(np.float32))
            row += 1
        first += span.num_samples
    return words
