"""CPU-assisted offload (`--cold-experts cpu`): the CPU computes some of a small step's misses.

A job is one token's use of one expert. With float weights the CPU and the GPU round differently, so
for batch invariance, who takes a job must follow from its token alone. The hot set therefore stays
as it was loaded, and the split between the CPU and the bus as it was measured then.
"""

import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import median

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
from finback.stage.lane import Event
from finback.stage.offload.layer import CachedExperts
from finback.stage.offload.source import OnHost
from finback.weights.tensors import TensorInfo

WAKING_SECONDS = 100e-6  # from a handover to the CPU's start, and from its end to the GPU's

OnCpu = Callable[[int], None]
"""Computes one layer's jobs in the handover, given the step's number of tokens."""


class Assistant:
    """The CPU's side of assisted offload: its kernels, and one handover that all layers share."""

    def __init__(self, config: Config, *, pinned: bool = True) -> None:
        handover = self.handover = Handover.empty(config, MAX_GRAPH_TOKENS, pinned=pinned)
        self._config = config
        self._launcher = Launcher()
        self._timed_jobs = itertools.count()
        routing = Routing(handover.experts, handover.weights)
        self._bound = BoundExperts(
            self._launcher, handover.x, routing, handover.outputs, config.expert_size
        )

    def adopt(self, layer: int, tensors: Sequence[TensorInfo], data: Sequence[Tensor]) -> OnCpu:
        """Bind the CPU's kernels to a layer's experts, whose `data` is in the file's layout."""
        matrices = []
        for tensor, stored in zip(tensors, data, strict=True):
            count, outputs, inputs = tensor.shape
            matrices.append(Matrix(tensor.format, (count, outputs, inputs), stored.view(count, -1)))
        gate, up, down = matrices
        return self._bound.bind(Experts(gate, up, down, self._config.layer(layer).expert_limit))

    def compile(self, progress: Progress) -> None:
        self._launcher.compile(progress)

    def seconds_for(self, on_cpu: OnCpu, experts: int, jobs: int, rounds: int = 15) -> float:
        """The CPU's median time for so many jobs of one token, in a layer of so many experts.

        Each round reads other experts, so that the processor's caches do not hold them.
        """
        handover, times = self.handover, []
        handover.x.fill_(1)
        handover.experts.fill_(-1)
        for _ in range(rounds):
            chosen = [next(self._timed_jobs) % experts for _ in range(jobs)]
            handover.experts.numpy()[0, :jobs] = chosen
            begun = time.perf_counter()
            on_cpu(1)
            times.append(time.perf_counter() - begun)
        return median(times)


def balanced(fetching: float, one_job: float, all_jobs: float, used: int) -> BusPart:
    """The bus's part of a token's misses, chosen so that the bus and the CPU finish together.

    The bus takes `fetching` seconds an expert. The CPU takes `one_job` seconds for one, and
    `all_jobs` for `used`. The bus has a lead, since the CPU's first job is its slowest.
    """
    per_job = max(all_jobs - one_job, 0) / max(used - 1, 1)
    starting = WAKING_SECONDS + one_job - per_job
    return BusPart(starting / (fetching + per_job), per_job / (fetching + per_job))


@dataclass(frozen=True, kw_only=True)
class AssistedExperts:
    """One offloaded layer whose misses, in a small step, are split between the CPU and the bus."""

    cached: CachedExperts
    on_cpu: OnCpu
    handover: Handover
    bus: BusPart
    on_host: OnHost
    handed: Event  # when the GPU has written the CPU's jobs into the handover

    def prepare(self, router: Router, step: Step) -> None:
        if len(step.tokens) > MAX_GRAPH_TOKENS:
            self.cached.prepare(router, step)

    def apply(
        self, ops: Ops, x: Tensor, routing: Routing, step: Step, predict: ExpertPredictor
    ) -> Tensor:
        cached, launch, handover = self.cached, self.cached.launch, self.handover
        if len(x) > MAX_GRAPH_TOKENS:
            return cached.apply(ops, x, routing, step, predict)
        kept = hand_over(launch, handover, x, routing, cached.residency, step, self.bus)
        self.on_host(self.handed.record)
        # The GPU's part is queued before the host waits, so the two parts overlap.
        cached.plan(kept, step, adapts=False)
        if self.bus == NO_BUS:  # the MoE skips experts that have no expert slot
            outputs = ops.moe(x, replace(cached.pool, slots=cached.residency.slots[0]), routing)
        else:
            cached.fetch_piece(0, len(x))
            outputs = cached.run_planned(ops, x, routing)
        if not launch.compile_only:
            self.on_host(partial(self._compute, len(x)))
        take_back(launch, handover, kept, outputs)
        return outputs

    def _compute(self, num_tokens: int) -> None:
        self.handed.synchronize()
        self.on_cpu(num_tokens)
