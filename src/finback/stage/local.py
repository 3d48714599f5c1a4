"""A stage in this process. It owns all that it uses, and depends on no ambient device."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from finback.core.batch import Batch, Span, SpanResult
from finback.core.errors import EngineError, FinbackError
from finback.core.pausable import Pausable, finish
from finback.core.placement import Capacity, ExpertReport, StagePlacement
from finback.core.progress import Progress, no_progress
from finback.model.forward import HiddenStates, Transformer
from finback.model.ranks import ALONE, Ranks
from finback.ops.backend import BACKENDS
from finback.ops.interface import BackendOps
from finback.ops.operands import Interleaving
from finback.stage.engram.tables import EngramTables
from finback.stage.footprint import StageFootprint
from finback.stage.interface import StepFuture
from finback.stage.lane import Lane
from finback.stage.loading.weights import load_proposer, load_transformer
from finback.stage.memory import (
    is_out_of_memory,
    out_of_memory,
    peak_bytes,
    release_memory,
    reserve,
)
from finback.stage.pipeline.interface import StepInputs
from finback.stage.runner.cuda_graphs import GraphRecorder
from finback.stage.runner.graph_check import warn_of_wrong
from finback.stage.runner.model_runner import ModelRunner
from finback.weights.checkpoint import Checkpoint
from finback.weights.drafters.schema import with_blocks
from finback.weights.inspection import refuse_hidden_faults
from finback.weights.shards import shard_config

if TYPE_CHECKING:
    from finback.stage.offload.cache import ExpertCache


class LocalStage:
    """A range of layers on one device of this process, with its KV cache and its CUDA graphs."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        placement: StagePlacement,
        capacity: Capacity,
        *,
        lane: Lane | None = None,
        roundings: bool = True,
        expert_profile: Path | None = None,
        progress: Progress = no_progress,
        ranks: Ranks = ALONE,
    ) -> None:
        """Load, compile and capture, so that no step ever waits for those.

        In a tensor split, it is one shard of the stage, and the other `ranks` must load meanwhile.
        """
        needed = checkpoint.require(
            placement.layers, embedding=placement.embedding, head=placement.head
        )
        refuse_hidden_faults(needed, checkpoint.config.experts)
        if placement.head and checkpoint.drafter:
            drafter = checkpoint.drafter.checkpoint
            refuse_hidden_faults(list(drafter.tensors.values()), drafter.config.experts)
        self.lane = lane or Lane(placement.device)
        self._placement = placement
        self._ranks = ranks
        footprint = self._footprint = StageFootprint.of(checkpoint, placement)
        borrowed = footprint.borrowed(capacity) if placement.hybrid else 0
        self._step_bytes = footprint.step(capacity) - borrowed
        self._runner: ModelRunner | None = None
        self._cache: ExpertCache | None = None
        self._tables = EngramTables(checkpoint, placement)
        try:
            with self.lane.current():
                self._runner = self._load(checkpoint, capacity, roundings, expert_profile, progress)
        except BaseException as error:
            if not is_out_of_memory(error):
                self._release()
                raise
        if self._runner is None:  # only now has the traceback let go of the tensors
            self._release()
            raise out_of_memory(placement.device)

    def reserve_scratch(self) -> None:
        """Reserve the largest step's memory. Loading any other stage frees the reservation."""
        if self.lane.cuda_stream is not None:
            with self.lane.current():
                reserve(self.lane.device, self._step_bytes)

    @property
    def runner(self) -> ModelRunner:
        if self._runner is None:
            raise EngineError("The model is closed.")
        return self._runner

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.runner.input_shape

    @property
    def has_head(self) -> bool:
        return self._placement.head

    @property
    def failure(self) -> str | None:
        try:
            self._check()
        except FinbackError as error:
            return str(error)
        return None

    def step(
        self, batch: Batch, hidden: HiddenStates | None = None, *, background: bool = False
    ) -> StepFuture:
        """Launch a whole step in the caller's thread. A `Pipeline` calls `launch` instead."""
        with self.lane.current():
            return finish(self.launch(batch, lambda: (hidden, None), None))

    def launch(
        self, batch: Batch, receive: StepInputs, interleaving: Interleaving | None
    ) -> Pausable[StepFuture]:
        """Launch a step for a `Pipeline`, as a generator that may pause between layers."""
        work = self.runner.launch(batch, *receive(), interleaving)
        self._tables.check()  # a following rank waits for no step, so it finds out only here
        launched = yield from work
        return replace(launched, wait=partial(self._checked, launched.wait))

    def restore(self, span: Span, *, background: bool = False) -> StepFuture:
        with self.lane.current():
            self.runner.restore(span)
        return StepFuture(wait=list)  # the copies are queued, and need nothing more of the span

    def peak_bytes(self) -> int:
        return peak_bytes(self.lane.device)

    def expert_report(self) -> ExpertReport:
        report = ExpertReport(self._placement.hot_experts, self._placement.cold_experts)
        with self.lane.current():
            return report + cache.report() if (cache := self._cache) else report

    def close(self) -> None:
        try:
            if self._cache:
                with self.lane.current():
                    self._cache.save_profile()
        finally:
            self._release()

    def _check(self) -> None:
        """Raise if the device has gone on without an expert or a row that it asked the CPU for."""
        if cache := self._cache:
            cache.check()
        self._tables.check()

    def _checked(self, wait: Callable[[], list[SpanResult]]) -> list[SpanResult]:
        """Wait for a step. If it lacked an expert or a row, that is the cause to report."""
        try:
            return wait()
        finally:
            self._check()

    def _release(self) -> None:
        try:
            self.lane.drain()
        finally:
            if self._runner:
                self._runner.close()
            self._runner, cache, self._cache = None, self._cache, None
            if cache:
                cache.close()
            self._tables.close()
        release_memory(self.lane.device)

    def _load(
        self,
        checkpoint: Checkpoint,
        capacity: Capacity,
        roundings: bool,
        expert_profile: Path | None,
        progress: Progress,
    ) -> ModelRunner:
        placement, device = self._placement, self.lane.device
        backend = BACKENDS[placement.backend]
        config = shard_config(checkpoint.config, self._ranks.shard)
        ops = backend.open(config, device, roundings, placement.kernel_choice)
        offloaded = {}
        if placement.hybrid:
            from finback.stage.offload.cache import ExpertCache  # a CPU install has no Triton

            footprint = self._footprint
            self._cache = ExpertCache(
                checkpoint,
                placement,
                footprint.cache_layout(placement.cold_experts, capacity),
                lambda num_tokens: footprint.kernels(replace(capacity, chunk=num_tokens)),
                expert_profile,
            )
            offloaded = self._cache.attach(ops, capacity.chunk, progress)
        embedding = self._cache.embedding if self._cache else None
        model = load_transformer(
            checkpoint,
            placement,
            capacity,
            ops,
            progress,
            roundings=roundings,
            cached=offloaded,
            embedding=embedding,
            tables=self._tables.open(ops),
            ranks=self._ranks,
        )
        runner = _runner_for(checkpoint, model, ops, capacity, self.lane, progress)
        runner.lender = self._cache

        release_memory(device)  # what loading passed through
        self.reserve_scratch()
        ops.warm_up(runner.rehearse, capacity.chunk, progress)
        can_capture = backend.captures_graphs and self.lane.cuda_stream is not None
        if can_capture:
            runner.pad_steps()  # even with no graphs, so that they change no bits
        if can_capture and placement.graphs != "off":
            release_memory(device)  # or the graphs' buffers would be carved from the reservation
            # A graph would keep its addresses in a loan, which is taken back between steps.
            prompt_graphs = placement.prompt_graphs and not placement.hybrid
            most_tokens = self._footprint.most_graph_tokens(placement.cold_experts)
            runner.capture(GraphRecorder(), prompt_graphs=prompt_graphs, most_tokens=most_tokens)
            self.reserve_scratch()
        if self._cache:
            self._cache.fill(progress)
        if placement.graphs == "checked":
            self._check_graphs(runner)
        self.lane.drain()
        self._check()
        return runner

    def _check_graphs(self, runner: ModelRunner) -> None:
        with self._cache.uncounted() if self._cache else nullcontext():
            wrong = runner.wrong_graphs()
        # A replay never pauses, so ranks that differed in their graphs would fall out of step.
        own = torch.tensor([[float(max(wrong, default=0))]], device=self.lane.device)
        if wrong := sorted({*wrong, *self._ranks.all_gather(own)[0].int().tolist()} - {0}):
            warn_of_wrong(self._placement.label, wrong)
            runner.drop_graphs()


def _runner_for(
    checkpoint: Checkpoint,
    model: Transformer,
    ops: BackendOps,
    capacity: Capacity,
    lane: Lane,
    progress: Progress,
) -> ModelRunner:
    """The model's runner, with the checkpoint's drafter if this stage has the head."""
    if not (checkpoint.drafter and model.head):
        return ModelRunner(model, checkpoint.config, capacity, lane)
    config = checkpoint.drafter.checkpoint.config
    # A drafter shares the model's ops, unless its experts are of another number or size.
    alike = config == with_blocks(checkpoint.config, checkpoint.drafter.design)
    drafter_ops = ops if alike else ops.sibling(shard_config(config, model.ranks.shard))
    proposer = load_proposer(checkpoint, model, capacity, drafter_ops, progress)
    return ModelRunner(model, config, capacity, lane, proposer)
