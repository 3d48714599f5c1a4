"""Runs batches through the forward pass on one device.

A small step replays a CUDA graph. A larger one launches the same forward pass kernel by kernel.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from finback.core.batch import MAX_GRAPH_TOKENS, Batch, Span, without_restores
from finback.core.config import Config
from finback.core.placement import Capacity
from finback.model.forward import HiddenStates, Transformer
from finback.ops.interface import CAPTURE_PRIORITY, Ops
from finback.ops.operands import SamplingBatch, Step
from finback.stage.interface import StepFuture
from finback.stage.kv_transfer.layout import SavedLayout
from finback.stage.kv_transfer.transfer import KVTransfer, StepSaves
from finback.stage.lane import Lane
from finback.stage.runner.checks import BatchChecks
from finback.stage.runner.cuda_graphs import GraphRecorder, Segments, graph_sizes
from finback.stage.runner.inputs import Inputs
from finback.stage.runner.logits import logit_offsets
from finback.stage.runner.page_table import PageTable
from finback.stage.runner.proposer import Proposer
from finback.stage.runner.results import LOGIT_TOKENS, FinalStep, Outputs, handed_step


@dataclass(frozen=True)
class _Graph:
    """A captured step, which reads and writes the same tensors on every replay."""

    num_tokens: int
    segments: Segments
    inputs: Inputs
    outputs: Outputs


class ModelRunner:
    """Copies a batch to the device, runs the model on it, and samples.

    Its methods expect the lane to be current.
    """

    def __init__(
        self,
        model: Transformer,
        config: Config,
        capacity: Capacity,
        lane: Lane,
        proposer: Proposer | None = None,
    ) -> None:
        """`config` has every layer of the KV cache, and so a drafter's too."""
        self.proposer = proposer
        self._model = model
        self._config = config
        self._capacity = capacity
        self._lane = lane
        self._device = lane.device
        self._page_table = PageTable(capacity, lane.device)
        # The extra slot takes the samples of padding.
        self._last_sampled = lane.handover("tokens", (capacity.slots + 1,), torch.int32)
        shape = (MAX_GRAPH_TOKENS, config.hc_mult, config.hidden_size)
        self._graph_hidden = lane.handover("hidden", shape, torch.float32)
        self._graphs: list[_Graph] = []
        self._observed = False
        layout = SavedLayout(config, model.kv_cache.numbers, roundings=model.kv_cache.roundings)
        self._kv_transfer = KVTransfer(model.kv_cache, layout, lane)
        self._checks = BatchChecks(
            config, capacity, layout, lane.device, embeds=model.embedding is not None
        )

    def step(self, batch: Batch, hidden: HiddenStates | None) -> StepFuture:
        num_tokens = sum(len(span.tokens) for span in batch)
        self._checks.batch(batch, num_tokens)
        if self.proposer:
            self.proposer.check(batch)
        self._checks.hidden(hidden, num_tokens)
        self._page_table.update(batch)
        for span in batch:
            self._kv_transfer.restore(span)
        batch = without_restores(batch)
        if not (self._model.kv_cache.numbers and any(span.saves for span in batch)):
            return self._launch(batch, num_tokens, hidden, None)
        saves = StepSaves(self._kv_transfer, batch)
        launched = self._launch(batch, num_tokens, hidden, saves if saves.need_watching else None)
        return replace(launched, saves=[saves.finish()])

    def restore(self, span: Span) -> None:
        """Apply only a span's restore."""
        self._checks.kv_transfers(span)
        self._kv_transfer.restore(span)

    @property
    def model(self) -> Transformer:
        return self._model

    def replays(self, num_tokens: int) -> bool:
        return any(graph.num_tokens >= num_tokens for graph in self._graphs)

    @contextmanager
    def through(self, ops: Ops) -> Iterator[None]:
        """Make steps call `ops` inside the block, even those that would replay. For a profile."""
        model = self._model
        self._model, self._observed = replace(model, ops=ops), True
        try:
            yield
        finally:
            self._model, self._observed = model, False

    def close(self) -> None:
        self._kv_transfer.close()

    def _launch(
        self, batch: Batch, num_tokens: int, hidden: HiddenStates | None, saves: StepSaves | None
    ) -> StepFuture:
        graph = next((c for c in self._graphs if c.num_tokens >= num_tokens), None)
        if graph:
            inputs = self._upload(batch, graph.inputs)
            if hidden and hidden.values.data_ptr() != self._graph_hidden.data_ptr():
                self._graph_hidden[:num_tokens].copy_(hidden.values)
            # A replay cannot be watched. With the graph's shapes, the bits are the same.
            if saves or self._observed:
                padded = HiddenStates(self._graph_hidden[: graph.num_tokens])
                outputs = self._run(inputs, padded, self._capacity.ctx, saves)
            else:
                for segment in graph.segments:
                    segment()
                outputs = graph.outputs
        else:
            num_samples = sum(span.num_samples for span in batch)
            inputs = self._upload(batch, Inputs.empty(num_tokens, num_samples, self._device))
            reach = max(span.end for span in batch)
            outputs = self._run(inputs, hidden or self._new_hidden(num_tokens), reach, saves)
        if self._model.head is None:
            return handed_step(batch, HiddenStates(outputs.hidden.values[:num_tokens]), self._lane)
        if any(span.logits_edit for span in batch):
            outputs = self._sample_again_edited(batch, inputs, outputs)
        if self.proposer and any(span.propose for span in batch):
            outputs = replace(outputs, proposals=self.proposer.propose(batch, inputs, outputs))
        return StepFuture(FinalStep(batch, outputs, self._model.logits, self._lane).result)

    def rehearse(self, sizes: Sequence[int]) -> None:
        """Run steps of so many tokens of nothing but padding, which changes no state."""
        if self.proposer:  # MTP multiplies each mHC copy as a token, which moves the kernels' edges
            sizes = sorted({*sizes, *graph_sizes(self._capacity.chunk)})
        for num_tokens in sizes:
            outputs = self._run(
                self._padding(num_tokens), self._new_hidden(num_tokens), self._capacity.ctx
            )
            if self._model.head is not None:
                self._model.logits(HiddenStates(outputs.hidden.values[:LOGIT_TOKENS]))
            del outputs  # or the next step could not use its memory
        if self.proposer:
            self.proposer.rehearse()

    def capture(self, recorder: GraphRecorder) -> None:
        """Capture a CUDA graph for each size of small step."""
        cuda_stream = torch.cuda.Stream(self._device, priority=CAPTURE_PRIORITY)
        # Largest first, so that the smaller graphs fit in its blocks.
        for num_tokens in reversed(graph_sizes(self._capacity.chunk)):
            inputs, hidden = (
                self._padding(num_tokens),
                HiddenStates(self._graph_hidden[:num_tokens]),
            )
            with torch.cuda.stream(cuda_stream), recorder.capturing() as segments:
                outputs = self._run(inputs, hidden, self._capacity.ctx)
            self._graphs.insert(0, _Graph(num_tokens, segments, inputs, outputs))
        if self.proposer:
            self.proposer.capture(recorder, cuda_stream)

    def _run(
        self, inputs: Inputs, hidden: HiddenStates, reach: int, saves: StepSaves | None = None
    ) -> Outputs:
        model = self._model
        last_sampled = self._last_sampled.index_select(0, inputs.places[:, 1])
        tokens = torch.where(inputs.tokens < 0, last_sampled, inputs.tokens)
        if model.embedding is not None:
            model.embed(tokens, hidden)
        watch = saves.watch if saves else None
        step = Step(tokens, inputs.places, self._page_table.entries, reach, watch)
        proposer = self.proposer
        hidden, tapped = model.forward_tapped(hidden, step, proposer.taps if proposer else ())
        outputs = Outputs(hidden)
        if model.head is not None and len(inputs.sample_indices):
            logits = model.logits(
                HiddenStates(hidden.values.index_select(0, inputs.sample_indices))
            )
            outputs = Outputs(hidden, logits, self._sample(logits, inputs))
        if proposer:
            proposer.observe(step, inputs, outputs, tapped)
        return outputs

    def _sample(self, logits: Tensor, inputs: Inputs) -> Tensor:
        sampled = self._model.ops.sample(
            logits, SamplingBatch(inputs.sample_integers, inputs.sample_floats)
        )
        # A failed sample is -1, and the step already launched after it must index nothing by that.
        self._last_sampled.index_copy_(0, inputs.sample_slots.long(), sampled.clamp(min=0))
        return sampled

    def _sample_again_edited(self, batch: Batch, inputs: Inputs, outputs: Outputs) -> Outputs:
        """Sample again from edited logits, outside the graph so that other steps pay nothing.

        Spans without an edit get the same tokens as the first time.
        """
        assert outputs.logits is not None
        logits = outputs.logits.clone()
        first = 0
        for span in batch:
            if span.logits_edit:
                offsets = logit_offsets(span.logits_edit, self._config.vocab)
                logits[first : first + span.num_samples] += offsets.to(
                    self._device, non_blocking=True
                )
            first += span.num_samples
        return replace(outputs, tokens=self._sample(logits, inputs))

    def _upload(self, batch: Batch, inputs: Inputs) -> Inputs:
        inputs.upload(batch, spare_slot=self._capacity.slots)
        return inputs

    def _padding(self, num_tokens: int) -> Inputs:
        num_samples = min(num_tokens, max(self._capacity.slots, MAX_GRAPH_TOKENS))
        return self._upload([], Inputs.empty(num_tokens, num_samples, self._device))

    def _new_hidden(self, num_tokens: int) -> HiddenStates:
        return HiddenStates(self._graph_hidden.new_empty(num_tokens, *self._graph_hidden.shape[1:]))
