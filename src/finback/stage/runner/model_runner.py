"""Turns batches into forward passes on one device: replayed when small, launched when large."""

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
from finback.stage.kv_transfer.transfer import KVTransfer, SavingStep, StepSaves
from finback.stage.lane import Lane
from finback.stage.runner.checks import Checks
from finback.stage.runner.cuda_graphs import GraphRecorder, Segments, graph_sizes
from finback.stage.runner.inputs import Inputs
from finback.stage.runner.logits import logit_offsets
from finback.stage.runner.page_table import PageTable
from finback.stage.runner.proposer import Proposer
from finback.stage.runner.results import LOGIT_ROWS, FinalStep, HandedStep, Outputs


@dataclass(frozen=True)
class _Captured:
    """A step that reads and writes the same tensors on every replay."""

    rows: int
    segments: Segments
    inputs: Inputs
    outputs: Outputs


class ModelRunner:
    """Its methods expect the lane to be current."""

    def __init__(
        self,
        model: Transformer,
        config: Config,
        capacity: Capacity,
        lane: Lane,
        proposer: Proposer | None = None,
    ) -> None:
        """`config` has every layer of the model's state, and so a drafter's too."""
        self.proposer = proposer
        self._model = model
        self._config = config
        self._capacity = capacity
        self._lane = lane
        self._device = lane.device
        self._page_table = PageTable(capacity, lane.device)
        # The extra slot takes the draws of padding.
        self._last_sampled = lane.handover("tokens", (capacity.slots + 1,), torch.int32)
        shape = (MAX_GRAPH_TOKENS, config.hc_mult, config.hidden_size)
        self._graph_streams = lane.handover("streams", shape, torch.float32)
        self._captured: list[_Captured] = []
        self._observed = False
        form = SavedLayout(config, model.kv_cache.numbers, roundings=model.kv_cache.roundings)
        self._kv_transfer = KVTransfer(model.kv_cache, form, lane)
        self._checks = Checks(
            config, capacity, form, lane.device, embeds=model.embedding is not None
        )

    def step(self, batch: Batch, hidden: HiddenStates | None) -> StepFuture:
        rows = sum(len(span.tokens) for span in batch)
        self._checks.batch(batch, rows)
        if self.proposer:
            self.proposer.check(batch)
        self._checks.hidden(hidden, rows)
        self._page_table.update(batch)
        for span in batch:
            self._kv_transfer.restore(span)
        batch = without_restores(batch)
        if not (self._model.kv_cache.numbers and any(span.saves for span in batch)):
            return self._launch(batch, rows, hidden, None)
        saves = StepSaves(self._kv_transfer, batch)
        launched = self._launch(batch, rows, hidden, saves if saves.need_watching else None)
        return SavingStep(launched, [saves.finish()])

    def restore(self, span: Span) -> None:
        """Only its restore, for one that comes in pieces ahead of its step."""
        self._checks.state(span)
        self._kv_transfer.restore(span)

    @property
    def model(self) -> Transformer:
        return self._model

    def replays(self, rows: int) -> bool:
        return any(captured.rows >= rows for captured in self._captured)

    @contextmanager
    def through(self, ops: Ops) -> Iterator[None]:
        """For a profile: inside, steps call `ops`, even those that would be replayed."""
        model = self._model
        self._model, self._observed = replace(model, ops=ops), True
        try:
            yield
        finally:
            self._model, self._observed = model, False

    def close(self) -> None:
        self._kv_transfer.close()

    def _launch(
        self, batch: Batch, rows: int, hidden: HiddenStates | None, saves: StepSaves | None
    ) -> StepFuture:
        captured = next((c for c in self._captured if c.rows >= rows), None)
        if captured:
            inputs = self._upload(batch, captured.inputs)
            if hidden and hidden.values.data_ptr() != self._graph_streams.data_ptr():
                self._graph_streams[:rows].copy_(hidden.values)
            # A replay cannot be watched. With the graph's shapes, the bits are the same.
            if saves or self._observed:
                padded = HiddenStates(self._graph_streams[: captured.rows])
                outputs = self._run(inputs, padded, self._capacity.ctx, saves)
            else:
                for segment in captured.segments:
                    segment()
                outputs = captured.outputs
        else:
            draws = sum(span.num_samples for span in batch)
            inputs = self._upload(batch, Inputs.empty(rows, draws, self._device))
            reach = max(span.end for span in batch)
            outputs = self._run(inputs, hidden or self._new_streams(rows), reach, saves)
        if self._model.head is None:
            return HandedStep(batch, HiddenStates(outputs.hidden.values[:rows]), self._lane)
        if any(span.logits_edit for span in batch):
            outputs = self._draw_again_steered(batch, inputs, outputs)
        if self.proposer and any(span.propose for span in batch):
            outputs = replace(outputs, proposals=self.proposer.propose(batch, inputs, outputs))
        return FinalStep(batch, outputs, self._model.logits, self._lane)

    def rehearse(self, sizes: Sequence[int]) -> None:
        """Run steps of so many tokens of nothing but padding, which changes no state."""
        if self.proposer:  # MTP multiplies each mHC copy as a token, which moves the kernels' edges
            sizes = sorted({*sizes, *graph_sizes(self._capacity.chunk)})
        for rows in sizes:
            outputs = self._run(self._padding(rows), self._new_streams(rows), self._capacity.ctx)
            if self._model.head is not None:
                self._model.logits(HiddenStates(outputs.hidden.values[:LOGIT_ROWS]))
            del outputs  # or the next step could not use its memory
        if self.proposer:
            self.proposer.rehearse()

    def capture(self, recorder: GraphRecorder) -> None:
        """Capture a CUDA graph for each size of small step."""
        stream = torch.cuda.Stream(self._device, priority=CAPTURE_PRIORITY)
        # Largest first, so that the smaller graphs fit in its blocks.
        for rows in reversed(graph_sizes(self._capacity.chunk)):
            inputs, hidden = self._padding(rows), HiddenStates(self._graph_streams[:rows])
            with torch.cuda.stream(stream), recorder.capturing() as segments:
                outputs = self._run(inputs, hidden, self._capacity.ctx)
            self._captured.insert(0, _Captured(rows, segments, inputs, outputs))
        if self.proposer:
            self.proposer.capture(recorder, stream)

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
        if model.head is not None and len(inputs.draw_rows):
            logits = model.logits(HiddenStates(hidden.values.index_select(0, inputs.draw_rows)))
            outputs = Outputs(hidden, logits, self._draw(logits, inputs))
        if proposer:
            proposer.observe(step, inputs, outputs, tapped)
        return outputs

    def _draw(self, logits: Tensor, inputs: Inputs) -> Tensor:
        drawn = self._model.ops.sample(
            logits, SamplingBatch(inputs.draw_integers, inputs.draw_floats)
        )
        # A failed draw is -1, and the step already launched after it must index nothing by that.
        self._last_sampled.index_copy_(0, inputs.draw_slots.long(), drawn.clamp(min=0))
        return drawn

    def _draw_again_steered(self, batch: Batch, inputs: Inputs, outputs: Outputs) -> Outputs:
        """Outside the graph, so that other requests pay nothing. Their draws come out the same."""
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
        return replace(outputs, tokens=self._draw(logits, inputs))

    def _upload(self, batch: Batch, inputs: Inputs) -> Inputs:
        inputs.upload(batch, spare_slot=self._capacity.slots)
        return inputs

    def _padding(self, rows: int) -> Inputs:
        draws = min(rows, max(self._capacity.slots, MAX_GRAPH_TOKENS))
        return self._upload([], Inputs.empty(rows, draws, self._device))

    def _new_streams(self, rows: int) -> HiddenStates:
        return HiddenStates(self._graph_streams.new_empty(rows, *self._graph_streams.shape[1:]))
