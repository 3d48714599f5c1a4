"""Runs batches through the forward pass (`model/forward.py`) on one device.

| Step | On a GPU |
|---|---|
| Small: up to 64 tokens | Replays a CUDA graph |
| A short prompt: up to 1,024 | Replays one too, if the plan had room and it samples at most 8 |
| Larger | Launches the same forward pass kernel by kernel, and can pause between its layers |

A step is padded to its graph's size even where there is no such graph, since the size chooses the
kernels and so the bits.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from finback.core.batch import MAX_GRAPH_TOKENS, Batch, Span, without_restores
from finback.core.config import Config
from finback.core.pausable import Pausable, finish
from finback.core.placement import Capacity
from finback.model.cuts import token_shape
from finback.model.forward import HiddenStates, Transformer
from finback.ops.interface import CAPTURE_PRIORITY, Ops
from finback.ops.operands import Interleaving, Recent, SamplingBatch, Step
from finback.stage.interface import StepFuture
from finback.stage.kv_transfer.layout import SavedLayout
from finback.stage.kv_transfer.snapshot_gather import SnapshotGather
from finback.stage.kv_transfer.transfer import KVTransfer, StepSaves
from finback.stage.lane import Lane
from finback.stage.runner.checks import BatchChecks
from finback.stage.runner.cuda_graphs import GraphRecorder, Replay, graph_sizes
from finback.stage.runner.footprint import (
    PROMPT_GRAPH_SAMPLES,
    PROMPT_GRAPH_SNAPSHOTS,
    prompt_graph_sizes,
)
from finback.stage.runner.graph_check import bits_of, trial_steps
from finback.stage.runner.inputs import Inputs
from finback.stage.runner.logits import apply_edit
from finback.stage.runner.outcomes import Outcomes
from finback.stage.runner.page_table import PageTable
from finback.stage.runner.proposer import Proposer
from finback.stage.runner.results import LOGIT_TOKENS, FinalStep, Outputs, headless_step


class Lender(Protocol):
    """The owner of memory that steps borrow, which is an expert cache."""

    def step(self, num_tokens: int) -> AbstractContextManager[None]:
        """Enclose the launch of a step that is padded to so many tokens, with its pauses."""

    def empty(self, shape: tuple[int, ...]) -> Tensor:
        """An uninitialised f32 tensor for the step that is being launched."""


@dataclass(frozen=True)
class _Graph:
    """A captured step, which reads and writes the same tensors on every replay."""

    replay: Replay
    inputs: Inputs
    hidden: Tensor  # its input, which the lane's stages share
    outputs: Outputs
    gather: SnapshotGather | None

    def can_take(self, snapshots: int) -> bool:
        return snapshots <= (self.gather.count if self.gather else 0)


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
        """Make a runner. `config` has every layer of the KV cache, and so a drafter's too."""
        self.proposer = proposer
        # Without layers of its own, it takes what the head does.
        self._first_layer = model.layers[0][0].index if model.layers else config.layers
        self.input_shape = token_shape(
            config, self._first_layer, roundings=model.kv_cache.roundings
        )
        self.lender: Lender | None = None
        self._model = model
        self._config = config
        self._capacity = capacity
        self._lane = lane
        self._device = lane.device
        self._page_table = PageTable(capacity, lane.device)
        self._outcomes = Outcomes(capacity, lane)
        self._sizes: list[int] = []  # that steps are padded to
        self._graphs: dict[int, _Graph] = {}  # by size
        self._observed = False
        layout = SavedLayout(config, model.kv_cache.numbers, roundings=model.kv_cache.roundings)
        self._kv_transfer = KVTransfer(model.kv_cache, layout, lane)
        takes = self.input_shape if model.embedding is None else None
        self._checks = BatchChecks(config, capacity, layout, lane.device, takes=takes)

    @property
    def model(self) -> Transformer:
        return self._model

    def launch(
        self,
        batch: Batch,
        hidden: HiddenStates | None,
        outcomes: Tensor | None = None,
        interleaving: Interleaving | None = None,
    ) -> Pausable[StepFuture]:
        """Launch a step, which pauses only with `interleaving`. `outcomes` are another lane's."""
        num_tokens = sum(len(span.tokens) for span in batch)
        self._checks.batch(batch, num_tokens)
        if self.proposer:
            self.proposer.check(batch)
        self._checks.hidden(hidden, num_tokens)
        self._page_table.update(batch)
        for span in batch:
            self._kv_transfer.restore(span)
        batch = without_restores(batch)
        saves = None
        if self._model.kv_cache.numbers and any(span.saves for span in batch):
            saves = StepSaves(self._kv_transfer, batch)

        num_samples = sum(span.num_samples for span in batch)
        size = self._padded_size(num_tokens, num_samples)
        graph = self._graphs.get(size) if _fits_a_graph(size, num_samples) else None
        snapshots = len(saves.stops) if saves else 0
        skips = size > MAX_GRAPH_TOKENS and all(span.skips_decoder for span in batch)
        if graph and graph.can_take(snapshots) and not (self._observed or skips):
            inputs = self._upload(batch, graph.inputs, outcomes)
            with self._borrowing(size):
                outputs = self._replay(graph, hidden, saves)
        else:
            if size <= MAX_GRAPH_TOKENS:  # a decode would overwrite the hidden states that it has
                interleaving = None
            # With the graph's shapes, the bits are the graph's.
            num_samples = len(graph.inputs.sample_indices) if graph else num_samples
            inputs = self._upload(batch, Inputs.empty(size, num_samples, self._device), outcomes)
            reach = max(span.end for span in batch)
            watch = saves.watcher() if saves else None
            # When the decoder next runs, it must find no NaN there, which a mask would not hide.
            for span in batch if skips else ():
                self._model.kv_cache.clear_windows(span.slot, self._config.decoder)
            with self._borrowing(size):
                forward = self._run(
                    inputs,
                    self._padded(hidden, size),
                    reach,
                    watch,
                    interleaving,
                    skips_decoder=skips,
                )
                del hidden  # which may have been copied
                outputs = (yield from forward) if interleaving else finish(forward)

        if self._model.head is None:
            output = HiddenStates(outputs.hidden.values[:num_tokens])
            launched = headless_step(batch, output, self._lane)
        else:
            launched = self._conclude(batch, inputs, outputs)
        return replace(launched, saves=[saves.finish()]) if saves else launched

    def restore(self, span: Span) -> None:
        """Apply only a span's restore."""
        self._checks.kv_transfers(span)
        self._kv_transfer.restore(span)

    def replays(self, num_tokens: int) -> bool:
        """Whether a step of so many tokens is small, and replays a CUDA graph."""
        return any(num_tokens <= size <= MAX_GRAPH_TOKENS for size in self._graphs)

    @contextmanager
    def through(self, ops: Ops) -> Iterator[None]:
        """Make steps call `ops` inside the block, even those that would replay. For a profile."""
        model = self._model
        self._model, self._observed = replace(model, ops=ops), True
        try:
            yield
        finally:
            self._model, self._observed = model, False

    def rehearse(self, sizes: Sequence[int]) -> None:
        """Run steps of so many tokens of nothing but padding, which writes no KV cache."""
        if self.proposer:  # MTP multiplies each mHC copy as a token, which moves the kernels' edges
            sizes = sorted({*sizes, *graph_sizes(self._capacity.chunk)})
        for size in sizes:
            inputs = self._padding(size, max(self._capacity.slots, MAX_GRAPH_TOKENS))
            with self._borrowing(size):
                outputs = finish(self._run(inputs, self._padded(None, size), self._capacity.ctx))
            if self._model.head is not None:
                self._model.logits(HiddenStates(outputs.hidden.values[:LOGIT_TOKENS]))
            del outputs  # or the next step could not use its memory
        self._outcomes.rehearse()
        if self.proposer:
            self.proposer.rehearse()

    def pad_steps(self) -> None:
        """From now on, pad each step to the size of the CUDA graph that it could replay."""
        self._sizes = graph_sizes(self._capacity.chunk) + prompt_graph_sizes(self._capacity.chunk)

    def capture(
        self, recorder: GraphRecorder, *, prompt_graphs: bool, most_tokens: int = MAX_GRAPH_TOKENS
    ) -> None:
        """Capture CUDA graphs of small steps up to a size, and if asked, of short prompts."""
        cuda_stream = torch.cuda.Stream(self._device, priority=CAPTURE_PRIORITY)

        def capture_all(sizes: list[int], max_samples: int, gather: SnapshotGather | None) -> None:
            shape = (sizes[-1], *self.input_shape)
            buffer = self._lane.shared_buffer(f"hidden of {shape}", shape, torch.float32)
            watch = gather.watch if gather else None
            for size in reversed(sizes):  # so that the smaller graphs fit in the largest's blocks
                inputs, hidden = self._padding(size, max_samples), HiddenStates(buffer[:size])
                with torch.cuda.stream(cuda_stream), recorder.capturing() as replay:
                    outputs = finish(self._run(inputs, hidden, self._capacity.ctx, watch))
                self._graphs[size] = _Graph(replay, inputs, hidden.values, outputs, gather)

        small, prompts = graph_sizes(self._capacity.chunk), prompt_graph_sizes(self._capacity.chunk)
        if prompt_graphs and prompts and self._model.layers:
            gather = SnapshotGather(self._model.kv_cache, PROMPT_GRAPH_SNAPSHOTS, self._device)
            capture_all(prompts, PROMPT_GRAPH_SAMPLES, gather)
        capture_all([size for size in small if size <= most_tokens], MAX_GRAPH_TOKENS, None)
        if self.proposer:
            self.proposer.capture(recorder, cuda_stream)

    def wrong_graphs(self) -> list[int]:
        """The sizes of the graphs whose replay differs from launching the same step.

        It overwrites the first slot and page. Every step runs whatever it finds, so that the ranks
        of a tensor split keep in step.
        """
        return sorted(
            {
                size
                for size, graph in self._graphs.items()
                for span, hidden in trial_steps(
                    self._config, self._first_layer, size, self._capacity.ctx, self._device
                )
                if not self._replays_as_launched(graph, span, hidden)
            }
        )

    def drop_graphs(self) -> None:
        """Launch every step directly from now on."""
        self._graphs.clear()
        if self.proposer:
            self.proposer.drop_graphs()

    def close(self) -> None:
        self._kv_transfer.close()

    def _borrowing(self, num_tokens: int) -> AbstractContextManager[None]:
        return self.lender.step(num_tokens) if self.lender else nullcontext()

    def _padded_size(self, num_tokens: int, num_samples: int) -> int:
        size = next((size for size in self._sizes if size >= num_tokens), num_tokens)
        return size if _fits_a_graph(size, num_samples) else num_tokens

    def _upload(self, batch: Batch, inputs: Inputs, outcomes: Tensor | None) -> Inputs:
        inputs.upload(batch, spare_slot=self._capacity.slots)
        self._outcomes.complete(batch, inputs, outcomes)
        return inputs

    def _replay(
        self, graph: _Graph, hidden: HiddenStates | None, saves: StepSaves | None
    ) -> Outputs:
        if hidden and hidden.values.data_ptr() != graph.hidden.data_ptr():
            graph.hidden[: len(hidden.values)].copy_(hidden.values)
        if graph.gather:  # even with no saves, since a larger step's indices would be out of range
            graph.gather.aim(saves.stops if saves else ())
        graph.replay()
        if saves and graph.gather:
            saves.take_gathered(graph.gather)
        return graph.outputs

    def _replays_as_launched(self, graph: _Graph, span: Span, hidden: Tensor) -> bool:
        size, num_samples = len(graph.inputs.tokens), len(graph.inputs.sample_indices)
        self._page_table.update([span])
        self._upload([span], graph.inputs, None)
        graph.hidden.zero_()  # as the launched step's padding is
        with self._borrowing(size):
            replayed = bits_of(self._model, self._replay(graph, HiddenStates(hidden), None), span)
        inputs = self._upload([span], Inputs.empty(size, num_samples, self._device), None)
        with self._borrowing(size):
            forward = self._run(
                inputs, self._padded(HiddenStates(hidden), size), self._capacity.ctx
            )
            return torch.equal(bits_of(self._model, finish(forward), span), replayed)

    def _run(
        self,
        inputs: Inputs,
        hidden: HiddenStates,
        reach: int,
        watch: Callable[[Sequence[Recent]], None] | None = None,
        interleaving: Interleaving | None = None,
        *,
        skips_decoder: bool = False,
    ) -> Pausable[Outputs]:
        """All of a step that a CUDA graph can hold."""
        model, proposer = self._model, self.proposer
        if model.embedding is not None:
            model.embed(inputs.tokens, hidden)
        pages = self._page_table.entries
        step = Step(inputs.tokens, inputs.places, pages, reach, watch, interleaving, skips_decoder)
        taps = proposer.taps if proposer else ()
        hidden, tapped = yield from model.forward_by_layer(hidden, step, taps)
        outputs = Outputs(hidden)
        if skips_decoder:
            return outputs
        if model.head is not None and len(inputs.sample_indices):
            last = HiddenStates(hidden.values.index_select(0, inputs.sample_indices))
            logits = model.logits(last)
            outputs = Outputs(hidden, logits, self._sample(logits, inputs))
        if proposer:
            proposer.observe(step, inputs, outputs, tapped)
        return outputs

    def _conclude(self, batch: Batch, inputs: Inputs, outputs: Outputs) -> StepFuture:
        """The head's work that only some steps need, outside the graph so that the rest skip it."""
        if any(span.logits_edit or span.late_edit for span in batch):
            outputs = self._sample_again_edited(batch, inputs, outputs)
        proposer = self.proposer if any(span.propose for span in batch) else None
        if proposer or any(span.drafts for span in batch):
            assert outputs.tokens is not None
            acceptance = self._outcomes.record_acceptance(batch, inputs, outputs.tokens)
            outputs = replace(outputs, accepted=acceptance.accepted)
            if proposer:
                proposals = proposer.propose(batch, inputs, outputs, acceptance, self._outcomes)
                outputs = replace(outputs, proposals=proposals)
        final = FinalStep(batch, outputs, self._model.logits, self._lane)
        return StepFuture(final.result, final.done, outcomes=self._outcomes.table)

    def _sample(self, logits: Tensor, inputs: Inputs) -> Tensor:
        options = SamplingBatch(inputs.sample_integers, inputs.sample_floats)
        sampled = self._model.ops.sample(logits, options)
        self._outcomes.record_tokens(inputs, sampled)
        return sampled

    def _sample_again_edited(self, batch: Batch, inputs: Inputs, outputs: Outputs) -> Outputs:
        """Wait for the edits while the forward pass runs. Spans without one keep their tokens."""
        assert outputs.logits is not None
        edits = [span.wait_for_edit() for span in batch]
        if not any(edits):
            return outputs
        logits, first = outputs.logits.clone(), 0
        for span, edit in zip(batch, edits, strict=True):
            if edit:
                apply_edit(logits[first : first + span.num_samples], edit)
            first += span.num_samples
        return replace(outputs, tokens=self._sample(logits, inputs))

    def _padding(self, size: int, max_samples: int) -> Inputs:
        inputs = Inputs.empty(size, min(size, max_samples), self._device)
        inputs.upload([], spare_slot=self._capacity.slots)
        return inputs

    def _padded(self, hidden: HiddenStates | None, size: int) -> HiddenStates:
        """A step's hidden states with zeros up to `size`, or with none, room for the embedding."""
        if hidden is None:
            shape = (size, *self.input_shape)
            if self.lender:
                return HiddenStates(self.lender.empty(shape))
            return HiddenStates(torch.empty(shape, dtype=torch.float32, device=self._device))
        missing = size - len(hidden.values)
        if not missing:
            return hidden
        widths = (0, 0) * len(self.input_shape) + (0, missing)
        return HiddenStates(torch.nn.functional.pad(hidden.values, widths))


def _fits_a_graph(size: int, num_samples: int) -> bool:
    return size <= MAX_GRAPH_TOKENS or num_samples <= PROMPT_GRAPH_SAMPLES
