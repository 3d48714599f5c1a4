"""The steps that `finback tune` times: a random model's, as CUDA graphs, with any launch settings.

A kernel alone would find its weights in the cache, and lack the neighbours that it overlaps.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from finback.core.batch import BATCH_INVARIANT_TOKENS, pages_for
from finback.core.placement import Capacity, KernelChoice, KernelSet
from finback.core.progress import Progress, no_progress
from finback.doctor.random_model import Blueprint, RandomWeights
from finback.model.forward import HiddenStates
from finback.ops.interface import CAPTURE_PRIORITY
from finback.ops.operands import Step
from finback.ops.triton.kernel_sets import open_ops
from finback.ops.triton.tunables import Alternatives, Settings
from finback.stage.lane import Lane, device_seconds
from finback.stage.memory import release_memory
from finback.stage.runner.cuda_graphs import GraphRecorder, Replay

STEP_SIZES = (4096, 1, 32, 1024, 192, 16, 64)  # in order of importance, should time run out
DEPTH = 4096  # of the sequence before each step; a multiple of every compressor's ratio

Chosen = Mapping[str, Settings]  # by the name of a tunable


@dataclass(frozen=True)
class Prepared:
    """A step that is ready to be repeated, and the list in which each run leaves its outputs."""

    run: Callable[[], object]
    outputs: list[Tensor]
    step: Step  # which a graph reads


class TimedSteps:
    """Steps of a random model that can be run again and again, with any launch settings."""

    def __init__(self, blueprint: Blueprint, kernels: KernelSet, lane: Lane) -> None:
        self._lane = lane
        self._ops = open_ops(blueprint.checkpoint.config, lane.device, KernelChoice(kernels))
        self._tunables = self._ops.launch.tunables
        largest = max(STEP_SIZES)
        ctx, weights = DEPTH + largest, RandomWeights(blueprint, self._ops, keep_stored=False)
        self._model = weights.model(Capacity(ctx=ctx, chunk=largest, slots=1, pages=pages_for(ctx)))
        self._hidden = weights.hidden(range(largest)).values
        self._positions = torch.arange(ctx, dtype=torch.int32, device=lane.device)
        self._tokens = self._positions % blueprint.checkpoint.config.vocab
        self._rings: list[tuple[Tensor, Tensor]] = []  # each with its values at `DEPTH`
        self._recorder = GraphRecorder()
        # A pool cannot be used again once all its graphs are gone.
        self._first_graph: Replay | None = None
        self._capture_stream = None
        if lane.cuda_stream is not None:
            self._capture_stream = torch.cuda.Stream(lane.device, priority=CAPTURE_PRIORITY)

    def warm_up(self, progress: Progress) -> dict[int, dict[str, Alternatives]]:
        """Compile the shipped kernels, fill the KV cache, and find each size's tunables."""
        met = {}
        with self._ops.compiling(progress):
            for size in STEP_SIZES:
                met[size] = self._tunables.met = {}
                self._forward(self._step(DEPTH, size))
        self._tunables.met = {}
        for start in range(0, DEPTH, len(self._hidden)):
            self._forward(self._step(start, len(self._hidden)))
        self._rings = [(ring, ring.clone()) for ring, _ in self._model.kv_cache.snapshot_rings()]
        return met

    def compile(self, size: int, choices: Sequence[Chosen]) -> None:
        """Compile the kernels of several choices at once. One that fails will fail again in use."""
        with suppress(Exception), self._ops.compiling(no_progress):
            for chosen in choices:
                self._tunables.chosen = dict(chosen)
                self._forward(self._step(DEPTH, size))

    def prepare(self, size: int, chosen: Chosen) -> Prepared:
        self._tunables.chosen, step = dict(chosen), self._step(DEPTH, size)
        outputs: list[Tensor] = []

        def launch() -> None:
            self._tunables.chosen = dict(chosen)
            outputs[:] = self._forward(step)

        launch()  # loads each kernel, which a capture must not do
        if self._capture_stream is None:
            return Prepared(launch, outputs, step)
        outputs.clear()
        with torch.cuda.stream(self._capture_stream), self._recorder.capturing() as replay:
            launch()
        self._first_graph = self._first_graph or replay
        return Prepared(replay, outputs, step)

    def seconds(self, prepared: Prepared, repeats: int) -> float:
        return device_seconds(self._lane.device, prepared.run, repeats)

    def forget_graphs(self) -> None:
        """Free the graphs' pool, once nothing that was prepared is in use."""
        self._recorder, self._first_graph = GraphRecorder(), None
        release_memory(self._lane.device)

    def _step(self, start: int, size: int) -> Step:
        own, end = self._positions[start : start + size], start + size
        places = torch.stack([own, 0 * own, 0 * own + start, 0 * own + end], dim=1)
        pages = self._positions[None, : pages_for(len(self._positions))]
        return Step(self._tokens[start:end], places, pages, end)

    def _forward(self, step: Step) -> list[Tensor]:
        for ring, values in self._rings:  # the last run has overwritten the window
            ring.copy_(values)
        size, model = len(step.tokens), self._model
        hidden = model.forward(HiddenStates(self._hidden[:size].clone()), step)
        samples = model.head is not None and size <= BATCH_INVARIANT_TOKENS
        return [hidden.values, model.logits(hidden)] if samples else [hidden.values]
