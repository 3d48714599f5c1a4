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
from finback.stage.runner.inputs import Inputs, fill_sampling, send
from finback.stage.runner.results import Outputs

NO_DRAFT = -2  # equals no sample, not even a failed one
_WIDTHS = (4, MAX_DRAFTS + 1, 4, 4)  # words of each span, in the sections of a `_DraftGraph`


@dataclass(frozen=True)
class _DraftGraph:
    """The input and the CUDA graph for drafting for up to `spans` spans.

    Its words are, section by section: each span's first sample, its slot and the position of that
    sample's token; its drafts; and the two parts of its `SamplingBatch`.
    """

    spans: int
    words: Tensor
    segments: Segments | None = None
    proposals: Tensor | None = None  # that the segments write


class Proposer:
    """Feeds a model drafter every step, and has it propose drafts for the spans that ask.

    Its methods expect the lane to be current.
    """

    def __init__(
        self, drafter: Drafter, count: int, config: Config, capacity: Capacity, device: torch.device
    ) -> None:
        def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        self.taps = drafter.taps
        self._drafter = drafter
        self._count = count
        # A step's outputs are copied here, so that one graph can follow steps of every size.
        num_samples = max(capacity.slots, MAX_GRAPH_TOKENS)
        self._hidden = zeros(num_samples, config.hc_mult, config.hidden_size, dtype=torch.float32)
        self._sampled = zeros(num_samples + MAX_DRAFTS + 1)
        self._offsets = torch.arange(MAX_DRAFTS + 1, dtype=torch.int32, device=device)
        self._no_sample = zeros(1) - 1
        most = min(capacity.slots, MAX_PROPOSING)
        sizes = sorted({min(2**power, most) for power in range(most.bit_length() + 1)})
        self._graphs = [_DraftGraph(spans, zeros(spans * sum(_WIDTHS))) for spans in sizes]

    def check(self, batch: Batch) -> None:
        asking = sum(span.propose for span in batch)
        num_samples = sum(span.num_samples for span in batch)
        if asking > self._graphs[-1].spans or (asking and num_samples > len(self._hidden)):
            raise ValueError(f"a step of {num_samples} samples cannot propose for {asking} spans")

    def observe(self, step: Step, inputs: Inputs, outputs: Outputs, tapped: list[Tensor]) -> None:
        sampled = self._no_sample
        if outputs.tokens is not None:
            sampled = torch.cat([outputs.tokens, sampled])
        self._drafter.observe(
            step, outputs.hidden, tapped, sampled.index_select(0, inputs.token_samples)
        )

    def propose(self, batch: Batch, inputs: Inputs, outputs: Outputs) -> Tensor:
        """The proposals, i32 [at least the spans that ask, count], valid until the next step."""
        assert outputs.tokens is not None
        asking, num_samples = sum(span.propose for span in batch), len(inputs.sample_indices)
        drafting = next(each for each in self._graphs if each.spans >= asking)
        self._sampled[:num_samples].copy_(outputs.tokens)
        torch.index_select(
            outputs.hidden.values, 0, inputs.sample_indices, out=self._hidden[:num_samples]
        )
        send(_words(batch, drafting.spans), drafting.words)
        if drafting.segments is None or drafting.proposals is None:
            return self._draft(drafting)
        for segment in drafting.segments:
            segment()
        return drafting.proposals

    def rehearse(self) -> None:
        """Draft for nothing but padding, which changes no state."""
        for drafting in self._graphs:
            send(_words([], drafting.spans), drafting.words)
            self._draft(drafting)

    def capture(self, recorder: GraphRecorder, cuda_stream: torch.cuda.Stream) -> None:
        """Capture after the steps' graphs, whose outputs must outlast a replay of these."""
        for index, drafting in reversed(list(enumerate(self._graphs))):
            with torch.cuda.stream(cuda_stream), recorder.capturing() as segments:
                proposals = self._draft(drafting)
            self._graphs[index] = replace(drafting, segments=segments, proposals=proposals)

    def _draft(self, drafting: _DraftGraph) -> Tensor:
        spans = drafting.spans
        sections = drafting.words.split_with_sizes([spans * width for width in _WIDTHS])
        places, drafts, integers, floats = (section.view(spans, -1) for section in sections)
        firsts, slots, positions, _ = places.unbind(1)
        sampled = self._sampled.index_select(0, (firsts[:, None] + self._offsets).flatten())
        matches = sampled.view(spans, -1) == drafts  # as in `Span.accepted`
        accepted = matches.cumprod(1, dtype=torch.int32).sum(1, dtype=torch.int32)
        tips_at = firsts + accepted
        tokens = self._sampled.index_select(0, tips_at)
        options = SamplingBatch(integers, floats.view(torch.float32))
        tips = Tips(tips_at, slots, positions + accepted, tokens, options)
        return self._drafter.draft(HiddenStates(self._hidden), tips, self._count)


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
            fill_sampling(
                span.sampling, 0, integers[row].view(np.uint32), floats[row].view(np.float32)
            )
            row += 1
        first += span.num_samples
    return words
