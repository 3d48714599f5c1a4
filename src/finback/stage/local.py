"""A stage in this process. It owns all that it uses, and depends on no ambient device."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from finback.core.batch import Batch, Span
from finback.core.config import Config
from finback.core.errors import EngineError
from finback.core.placement import Capacity, ExpertReport, StagePlacement
from finback.core.progress import Progress, no_progress
from finback.model.drafters.footprint import tap_bytes
from finback.model.footprint import step_bytes
from finback.model.forward import HiddenStates, Transformer
from finback.ops.cpu.team import disband_team
from finback.ops.interface import Ops
from finback.ops.reference.backend import ReferenceOps
from finback.stage.interface import StepFuture
from finback.stage.lane import Lane
from finback.stage.loading.weights import load_model, load_proposer
from finback.stage.memory import (
    is_out_of_memory,
    out_of_memory,
    peak_bytes,
    release_memory,
    reserve,
)
from finback.stage.runner.cuda_graphs import GraphRecorder, graph_sizes
from finback.stage.runner.model_runner import ModelRunner
from finback.weights.checkpoint import Checkpoint
from finback.weights.drafters.schema import with_blocks
from finback.weights.inspection import refuse_hidden_faults

if TYPE_CHECKING:
    from finback.stage.offload.cache import ExpertCache


class LocalStage:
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
    ) -> None:
        """Load, compile and capture, so that no step ever waits for those."""
        needed = checkpoint.require(
            placement.layers, embedding=placement.embedding, head=placement.head
        )
        refuse_hidden_faults(needed, checkpoint.config.experts)
        if placement.head and checkpoint.drafter:
            drafter = checkpoint.drafter.checkpoint
            refuse_hidden_faults(list(drafter.tensors.values()), drafter.config.experts)
        self.lane = lane or Lane(placement.device)
        self._placement = placement
        self._step_bytes = step_bytes(checkpoint.config, capacity, placement.backend)
        self._step_bytes += tap_bytes(checkpoint, capacity) * placement.head
        self._runner: ModelRunner | None = None
        self._cache: ExpertCache | None = None
        try:
            with self.lane.current():
                if placement.backend == "reference":
                    self._runner = self._start_reference(checkpoint, capacity, roundings, progress)
                elif placement.backend == "cpu":
                    self._runner = self._start_cpu(checkpoint, capacity, progress)
                else:
                    self._runner = self._start_kernels(
                        checkpoint, capacity, expert_profile, progress
                    )
        except BaseException as error:
            if not is_out_of_memory(error):
                self._release()
                raise
        if self._runner is None:  # only now has the traceback let go of the tensors
            self._release()
            raise out_of_memory(placement.device)
        if placement.backend == "cpu" or placement.cpu_assists:
            disband_team()  # another thread runs the steps

    def reserve_scratch(self) -> None:
        """To be called again after another stage loads, which frees what any device reserved."""
        if self.lane.cuda_stream is not None:
            with self.lane.current():
                reserve(self.lane.device, self._step_bytes)

    @property
    def runner(self) -> ModelRunner:
        if self._runner is None:
            raise EngineError("The model is closed.")
        return self._runner

    def step(self, batch: Batch, hidden: HiddenStates | None = None) -> StepFuture:
        with self.lane.current():
            return self.runner.step(batch, hidden)

    def restore(self, span: Span) -> None:
        """Apply a span's restore and nothing else, in the order of the steps."""
        with self.lane.current():
            self.runner.restore(span)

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

    def _release(self) -> None:
        try:
            self.lane.drain()
        finally:
            if self._runner:
                self._runner.close()
            self._runner, cache, self._cache = None, self._cache, None
            if cache:
                cache.close()
        release_memory(self.lane.device)

    def _start_reference(
        self, checkpoint: Checkpoint, capacity: Capacity, roundings: bool, progress: Progress
    ) -> ModelRunner:
        ops = ReferenceOps(checkpoint.config, self.lane.device, roundings=roundings)
        model = load_model(
            checkpoint, self._placement, capacity, ops, progress, roundings=roundings
        )
        build = partial(ReferenceOps, device=self.lane.device, roundings=roundings)
        return self._runner_for(checkpoint, model, capacity, build, progress)

    def _start_cpu(
        self, checkpoint: Checkpoint, capacity: Capacity, progress: Progress
    ) -> ModelRunner:
        from finback.ops.cpu.backend import CpuOps  # loads LLVM, which a GPU's stage can do without

        ops = CpuOps(checkpoint.config)
        model = load_model(checkpoint, self._placement, capacity, ops, progress)
        build = partial(CpuOps, launcher=ops.launcher)
        runner = self._runner_for(checkpoint, model, capacity, build, progress)
        ops.launcher.compile(progress)
        return runner

    def _runner_for(
        self,
        checkpoint: Checkpoint,
        model: Transformer,
        capacity: Capacity,
        build_ops: Callable[[Config], Ops],
        progress: Progress,
    ) -> ModelRunner:
        """A drafter shares the model's ops, unless its experts are of another number or size."""
        if not (checkpoint.drafter and model.head):
            return ModelRunner(model, checkpoint.config, capacity, self.lane)
        config = checkpoint.drafter.checkpoint.config
        alike = config == with_blocks(checkpoint.config, checkpoint.drafter.design)
        ops = model.ops if alike else build_ops(config)
        proposer = load_proposer(checkpoint, model, capacity, ops, progress)
        return ModelRunner(model, config, capacity, self.lane, proposer)

    def _start_kernels(
        self, checkpoint: Checkpoint, capacity: Capacity, profile: Path | None, progress: Progress
    ) -> ModelRunner:
        # A CPU install has no Triton.
        from finback.ops.triton.backend import TritonOps
        from finback.ops.triton.launcher import CAPTURE_PRIORITY
        from finback.stage.offload.cache import ExpertCache

        config, placement, device = checkpoint.config, self._placement, self.lane.device
        ops, recorder = TritonOps(config, device), GraphRecorder()
        if placement.hybrid:
            self._cache = ExpertCache(checkpoint, placement, profile)
            self._cache.load(ops.launch, recorder.on_host, progress)
            if self._cache.needs_host:
                ops.stop_branching()
        cached = self._cache.routed if self._cache else {}
        model = load_model(checkpoint, placement, capacity, ops, progress, cached=cached)
        build = partial(TritonOps, device=device, launch=ops.launch)
        runner = self._runner_for(checkpoint, model, capacity, build, progress)
        if device.type == "cpu":  # Triton's interpreter
            return runner

        release_memory(device)  # what loading passed through
        self.reserve_scratch()
        sizes = ops.distinct_sizes(capacity.chunk)
        if runner.proposer:  # MTP multiplies each stream as a row, which moves the edges
            sizes = sorted({*sizes, *graph_sizes(capacity.chunk)})

        def rehearse() -> None:
            for rows in sizes:
                runner.rehearse(rows)
            if runner.proposer:
                runner.proposer.rehearse()

        with ops.compiling(progress):
            rehearse()
        rehearse()  # loads each kernel, which a capture must not do
        runner.capture(recorder, torch.cuda.Stream(device, priority=CAPTURE_PRIORITY))
        self.lane.drain()
        return runner
