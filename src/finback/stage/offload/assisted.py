"""The CPU's help with a step's misses: it computes some experts where they lie in pinned RAM.

A job is one token's use of one expert. With integer weights the CPU gives a job the bits that the
GPU would, so who computes it changes only the speed. That is checked as the stage loads.
"""

import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from statistics import median

import torch
from torch import Tensor

from finback.core.batch import MAX_GRAPH_TOKENS
from finback.core.config import Config
from finback.ops import doorbell
from finback.ops.cpu.expert_service import ExpertService
from finback.ops.cpu.launcher import Launcher
from finback.ops.operands import Experts, Matrix, Routing
from finback.ops.triton.backend import TritonOps
from finback.ops.triton.handover import Handover, hand_over, take_back
from finback.ops.triton.residency import Costs
from finback.stage.offload.layer import Assistance, CachedExperts, is_small
from finback.stage.offload.pinning import PinnedMemory
from finback.stage.offload.prefetch import fetch_seconds

CROSSING_SECONDS = 15e-6  # of a request and its answer, over the bus
WAKING_SECONDS = 0.1  # of requests before any is timed, so that no thread is still asleep
TIMED_ROUNDS = 9
TIMED_TOKENS = 4

_log = logging.getLogger(__name__)


class Assistant:
    """The CPU's side of a stage's MoE layers, with the one handover that they share.

    Unless it must be `exact`, it also takes the jobs of small steps that it rounds differently.
    """

    def __init__(
        self,
        config: Config,
        ops: TritonOps,
        pinned: PinnedMemory,
        launcher: Launcher,
        max_tokens: int,
        *,
        exact: bool,
    ) -> None:
        tokens = max(max_tokens, MAX_GRAPH_TOKENS)  # a small step may be padded beyond the chunk
        used, width = config.experts_used, config.hidden_size
        handover = self._handover = Handover(
            pinned.doorbell(),
            pinned.buffer(tokens, width),
            pinned.buffer(tokens, used, dtype=torch.int32),
            pinned.buffer(tokens, used),
            pinned.buffer(tokens, used, width),
        )
        routing, bell = Routing(handover.members, handover.weights), handover.bell.words
        self.service = ExpertService(
            launcher, bell, handover.x, routing, handover.outputs, config.expert_size
        )
        self._config, self._ops, self._exact = config, ops, exact
        self._layers: list[CachedExperts] = []

    def adopt(self, cached: CachedExperts) -> None:
        """Offer to compute a layer's experts in their host slots, if it has enough to matter."""
        in_slots, stored = cached.experts_of(0), cached.source.matrices
        if len(stored[0]) < self._config.experts_used:
            return
        if self._exact and not self._ops.most_int8_jobs(in_slots, 1):
            return

        def most_jobs(num_tokens: int) -> int:
            if is_small(num_tokens):
                return num_tokens
            fits = num_tokens <= len(self._handover.x)
            return self._ops.most_int8_jobs(in_slots, num_tokens) if fits else 0

        gate, up, down = (
            Matrix(matrix.format, (len(data), *matrix.shape[1:]), data)
            for matrix, data in zip(
                (in_slots.gate, in_slots.up, in_slots.down), stored, strict=True
            )
        )
        number = self.service.add_layer(Experts(gate, up, down, in_slots.limit))
        cached.assistance = Assistance(self._handover, number, most_jobs)
        self._layers.append(cached)

    @property
    def has_layers(self) -> bool:
        return bool(self._layers)

    def calibrate(self) -> None:
        """Set the costs by which misses are divided. Until then the bus takes them all.

        This overwrites staging slots, and needs the service to be answered.
        """
        kinds = {_formats(cached.in_slots): cached for cached in self._layers}
        if self._exact and not all(map(self._has_the_gpus_bits, kinds.values())):
            _log.warning(
                "This CPU and %s round an expert differently, so the GPU computes them all. "
                "--cold-experts cpu is faster, and changes results slightly.",
                self._ops.launch.device,
            )
            return
        cached = self._layers[0]
        costs = self._time(cached)
        cached.residency.costs.copy_(torch.tensor(costs, device="cpu"))
        _log.info(
            "An expert takes %.0f us to reach %s, and the CPU computes one in %.0f us.",
            1e6 * costs.fetching,
            self._ops.launch.device,
            1e6 * (costs.per_expert + costs.per_job),
        )

    def _has_the_gpus_bits(self, cached: CachedExperts) -> bool:
        experts, residency = cached.pinned_experts()[: self._config.experts_used], cached.residency
        x, routing = self._step(experts, 1)
        slot_of = {expert: cached.small.even + n for n, expert in enumerate(experts)}
        moves = self._integers([len(experts), *(n for move in slot_of.items() for n in move)])
        cached.source.fetch_pinned(
            cached.launch, residency, cached.in_slots, moves, range(len(experts))
        )
        slots = self._integers([slot_of.get(n, -1) for n in range(len(residency.slots[0]))])
        expected = self._ops.moe(x, replace(cached.in_slots, slots=slots), routing)
        found = self._compute(cached, experts, x, routing)
        return torch.equal(found.view(torch.int32), expected.view(torch.int32))

    def _time(self, cached: CachedExperts) -> Costs:
        used, pinned = self._config.experts_used, cached.pinned_experts()

        def seconds(count: int, num_tokens: int) -> float:
            """Time so many experts: other ones each round, which no processor's cache holds."""
            pinned[:] = pinned[count:] + pinned[:count]
            self._compute(cached, pinned[:count], *self._step(pinned[:used], num_tokens))
            return 1e-9 * int(self._handover.bell.words[doorbell.NANOSECONDS])

        awake_at = time.monotonic() + WAKING_SECONDS
        while time.monotonic() < awake_at:
            seconds(used, TIMED_TOKENS)
        one, all_used, batched = (
            median(seconds(*shape) for _ in range(TIMED_ROUNDS))
            for shape in ((1, 1), (used, 1), (used, TIMED_TOKENS))
        )
        each = min(max((all_used - one) / max(used - 1, 1), all_used / used / 2), one)
        per_job = min(max((batched - all_used) / (used * (TIMED_TOKENS - 1)), 0), each)
        return Costs(fetch_seconds(cached), CROSSING_SECONDS + one - each, each - per_job, per_job)

    def _step(self, experts: Sequence[int], num_tokens: int) -> tuple[Tensor, Routing]:
        """Random inputs of so many tokens, which all use these experts."""
        random = torch.Generator().manual_seed(0)
        x, weights = (
            torch.randn(num_tokens, size, generator=random, device="cpu")
            for size in (self._config.hidden_size, len(experts))
        )
        chosen, device = self._integers([experts] * num_tokens), self._ops.launch.device
        places = self._integers([[0, 0, 0, num_tokens]] * num_tokens)
        return x.half().to(device), Routing(chosen, weights.to(device), places)

    def _compute(
        self, cached: CachedExperts, experts: Sequence[int], x: Tensor, routing: Routing
    ) -> Tensor:
        """Have the CPU compute these experts' jobs as a step would, and wait for them."""
        assert cached.assistance is not None
        residency, chosen = cached.residency, self._integers(experts).long()
        residency.on_cpu.fill_(-1)[chosen] = residency.host_slot[chosen]
        residency.cpu_seconds.fill_(1)
        outputs = torch.zeros(*routing.experts.shape, x.shape[1], device=x.device)
        hand_over(cached.launch, self._handover, x, routing, residency, cached.assistance.layer)
        take_back(cached.launch, self._handover, routing, residency, outputs)
        residency.cpu_seconds.zero_().item()
        return outputs

    def _integers(self, values: Sequence[int] | Sequence[Sequence[int]]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self._ops.launch.device)


def _formats(experts: Experts) -> tuple[str, ...]:
    return tuple(matrix.format.name for matrix in (experts.gate, experts.up, experts.down))
