"""Runs a model drafter behind a stage's steps.

It observes every step, within the step's own graph. Drafting is a second graph, replayed only when
a span asks. That graph starts from the acceptance that the device has worked out, and leaves its
proposals in the outcomes, so the host reads nothing in between.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from finback.core.batch import MAX_GRAPH_TOKENS, MAX_PROPOSING, Batch
from finback.core.config import Config
from finback.core.placement import Capacity
from finback.model.cuts import token_shape
from finback.model.drafters.interface import Drafter, Tips
from finback.model.forward import HiddenStates
from finback.ops.operands import SamplingBatch, Step
from finback.stage.runner.cuda_graphs import GraphRecorder, Replay
from finback.stage.runner.inputs import Inputs, fill_sampling, send
from finback.stage.runner.outcomes import Acceptance, Outcomes
from finback.stage.runner.results import Outputs

_WIDTH = 4  # the words of one span in each section of a `_DraftGraph`
_SECTIONS = 3


@dataclass(frozen=True)
class _DraftGraph:
    """The input and the CUDA graph for drafting for up to `spans` spans.

    Its words are, section by section: each span's index among those that sample, its slot, and
    whether it is more than padding; then the two parts of its `SamplingBatch`.
    """

    spans: int
    words: Tensor
    replay: Replay | None = None
    proposals: Tensor | None = None  # that a replay writes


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
        self._hidden = zeros(num_samples, *token_shape(config, config.layers), dtype=torch.float32)
        self._sampled = zeros(num_samples)
        self._positions = zeros(num_samples)  # of the sampled tokens
        self._last_samples = zeros(num_samples)
        self._no_sample = zeros(1) - 1
        most = min(capacity.slots, MAX_PROPOSING)
        sizes = sorted({min(2**power, most) for power in range(most.bit_length() + 1)})
        self._graphs = [_DraftGraph(spans, zeros(spans * _SECTIONS * _WIDTH)) for spans in sizes]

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

    def propose(
        self,
        batch: Batch,
        inputs: Inputs,
        outputs: Outputs,
        acceptance: Acceptance,
        outcomes: Outcomes,
    ) -> Tensor:
        """The proposals, i32 [the spans that ask, count], valid until the next step."""
        assert outputs.tokens is not None
        asking, num_samples = sum(span.propose for span in batch), len(inputs.sample_indices)
        graph = next(each for each in self._graphs if each.spans >= asking)
        self._sampled[:num_samples].copy_(outputs.tokens)
        self._positions[:num_samples].copy_(inputs.sample_integers[:, 1])
        self._last_samples[: len(acceptance.last_samples)].copy_(acceptance.last_samples)
        torch.index_select(
            outputs.hidden.values, 0, inputs.sample_indices, out=self._hidden[:num_samples]
        )
        send(_words(batch, graph.spans), graph.words)
        if graph.replay is not None:
            graph.replay()
        proposals = self._draft(graph) if graph.proposals is None else graph.proposals
        slots = graph.words.view(-1, _WIDTH)[:asking, 1]
        outcomes.record_proposals(slots, proposals[:asking])
        return proposals[:asking]

    def rehearse(self) -> None:
        """Draft for nothing but padding, which writes no KV cache."""
        for graph in self._graphs:
            send(_words([], graph.spans), graph.words)
            self._draft(graph)

    def capture(self, recorder: GraphRecorder, cuda_stream: torch.cuda.Stream) -> None:
        """Capture after the steps' graphs, whose outputs must outlast a replay of these."""
        for index, graph in reversed(list(enumerate(self._graphs))):
            with torch.cuda.stream(cuda_stream), recorder.capturing() as replay:
                proposals = self._draft(graph)
            self._graphs[index] = replace(graph, replay=replay, proposals=proposals)

    def drop_graphs(self) -> None:
        self._graphs = [_DraftGraph(graph.spans, graph.words) for graph in self._graphs]

    def _draft(self, graph: _DraftGraph) -> Tensor:
        places, integers, floats = graph.words.view(_SECTIONS, graph.spans, _WIDTH)
        spans, slots, real, _ = places.unbind(1)
        last = self._last_samples.index_select(0, spans)
        positions = self._positions.index_select(0, last) * real - 1
        options = SamplingBatch(integers, floats.view(torch.float32))
        tips = Tips(last, slots, positions, self._sampled.index_select(0, last), options)
        return self._drafter.draft(HiddenStates(self._hidden), tips, self._count)


def _words(batch: Batch, spans: int) -> np.ndarray:
    words = np.zeros((_SECTIONS, spans, _WIDTH), np.int32)
    places, integers, floats = words[0], words[1].view(np.uint32), words[2].view(np.float32)
    row = 0
    for index, span in enumerate(span for span in batch if span.sampling):
        if span.propose and span.sampling:
            places[row, :3] = index, span.slot, 1
            fill_sampling(span.sampling, 0, integers[row], floats[row])
            row += 1
    return words.ravel()
