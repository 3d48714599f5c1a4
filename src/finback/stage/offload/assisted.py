"""Layers whose misses the CPU shares with the bus in small steps.

The two round differently, so who takes a job must follow from its row alone. The hot set therefore
stays as it was loaded, and the shares as they were measured then.
"""

import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import median

import torch
from torch import Tensor

from finback.core.batch import MAX_GRAPH_TOKENS
from finback.core.config import Config
from finback.core.progress import Progress
from finback.model.weights import ExpertPredictor
from finback.ops.cpu.bound_experts import BoundExperts
from finback.ops.cpu.launcher import Launcher
from finback.ops.interface import Ops
from finback.ops.operands import Experts, Matrix, Router, Routing, Step
from finback.ops.triton.handover import NO_BUS, BusPart, Handover, hand_over, take_back
from finback.ops.triton.residency import plan_moves
from finback.stage.offload.layer import CachedExperts
from finback.weights.tensors import TensorInfo

WAKING_SECONDS = 100e-6  # from a handover to the CPU's start, and from its end to the GPU's

OnCpu = Callable[[int], None]
"""Computes one layer's jobs in the first so many rows of the handover."""


class Assistant:
    """The CPU's side, for all of a stage's layers. They use its one handover in turn."""

    def __init__(self, config: Config, *, pinned: bool = True) -> None:
        handover = self.handover = Handover.empty(config, MAX_GRAPH_TOKENS, pinned=pinned)
        self._config = config
        self._launcher = Launcher()
        self._turns = itertools.cycle(range(config.experts))
        routing = Routing(handover.experts, handover.weights)
        self._bound = BoundExperts(
            self._launcher, handover.x, routing, handover.outputs, config.expert_size
        )

    def adopt(self, layer: int, tensors: Sequence[TensorInfo], data: Sequence[Tensor]) -> OnCpu:
        """A layer's experts, over their bytes in the file's order."""
        matrices = []
        for tensor, stored in zip(tensors, data, strict=True):
            count, outputs, inputs = tensor.shape
            matrices.append(Matrix(tensor.format, (count, outputs, inputs), stored.view(count, -1)))
        gate, up, down = matrices
        return self._bound.bind(Experts(gate, up, down, self._config.expert_limits[layer]))

    def compile(self, progress: Progress) -> None:
        self._launcher.compile(progress)

    def seconds_for(self, on_cpu: OnCpu, jobs: int, rounds: int = 15) -> float:
        """For so many jobs of one row. Each round reads other experts, which no cache holds."""
        handover, times = self.handover, []
        handover.x.fill_(1)
        handover.experts.fill_(-1)
        for _ in range(rounds):
            handover.experts.numpy()[0, :jobs] = [next(self._turns) for _ in range(jobs)]
            begun = time.perf_counter()
            on_cpu(1)
            times.append(time.perf_counter() - begun)
        return median(times)


def balanced(crossing: float, one_job: float, all_jobs: float, used: int) -> BusPart:
    """So that the bus, at `crossing` seconds an expert, finishes when the CPU does.

    The bus has a lead, since the CPU's first job takes longer than each of its others.
    """
    each = max(all_jobs - one_job, 0) / max(used - 1, 1)
    starting = WAKING_SECONDS + one_job - each
    return BusPart(starting / (crossing + each), each / (crossing + each))


@dataclass(frozen=True, kw_only=True)
class AssistedExperts:
    cached: CachedExperts
    on_cpu: OnCpu
    handover: Handover
    bus: BusPart
    on_host: Callable[[Callable[[], None]], None]  # runs work now, or between a graph's segments
    handed: torch.cuda.Event

    def prepare(self, router: Router, step: Step) -> None:
        if len(step.tokens) > MAX_GRAPH_TOKENS:
            self.cached.prepare(router, step)

    def apply(
        self, ops: Ops, x: Tensor, routing: Routing, step: Step, guess: ExpertPredictor
    ) -> Tensor:
        cached, launch, handover = self.cached, self.cached.launch, self.handover
        if len(x) > MAX_GRAPH_TOKENS:
            return cached.apply(ops, x, routing, step, guess)
        kept = hand_over(launch, handover, x, routing, cached.residency, step, self.bus)
        self.on_host(self.handed.record)
        # The GPU's part is queued before the host waits, so the two parts overlap.
        plan_moves(launch, cached.residency, kept, step, cached.staging, adapts=False)
        if self.bus != NO_BUS:
            cached.move()
        outputs = ops.moe(x, cached.pool, routing)  # skips experts that have no slot
        if not launch.compile_only:
            self.on_host(partial(self._compute, len(x)))
        take_back(launch, handover, kept, outputs)
        return outputs

    def _compute(self, rows: int) -> None:
        self.handed.synchronize()
        self.on_cpu(rows)
