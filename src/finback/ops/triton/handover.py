"""Kernels of CPU-assisted offload, which hand jobs to the CPU and take its outputs back.

A job is one token's use of one routed expert. The kernels write and read pinned host memory
themselves, so each way is one launch.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.core.config import Config
from finback.ops.operands import Routing, Step
from finback.ops.triton.launcher import Launcher
from finback.ops.triton.primitives import await_inputs
from finback.ops.triton.residency import PADDING_END, Residency

COLUMNS = 1024  # that a program takes back


@dataclass(frozen=True)
class Handover:
    """The buffers in pinned host memory through which the GPU and the CPU exchange jobs."""

    x: Tensor  # f32 [tokens, D]
    experts: Tensor  # i32 [tokens, used]: the CPU's jobs, and -1 for the others
    weights: Tensor  # f32 [tokens, used]
    outputs: Tensor  # f32 [tokens, used, D]

    @classmethod
    def empty(cls, config: Config, num_tokens: int, *, pinned: bool) -> "Handover":
        def zeros(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.zeros(num_tokens, *shape, dtype=dtype, device="cpu", pin_memory=pinned)

        used, width = config.experts_used, config.hidden_size
        return cls(zeros(width), zeros(used, dtype=torch.int32), zeros(used), zeros(used, width))


@dataclass(frozen=True)
class BusPart:
    """How many of a token's misses the GPU fetches: the first `lead + share * misses`, rounded."""

    lead: float
    share: float


NO_BUS = BusPart(0.0, 0.0)  # for experts that the GPU cannot fetch by itself


@triton.jit
def hand_over_kernel(
    x,
    chosen,
    weights,
    places,
    hot_slot,
    uses,
    lookups,
    kept,
    host_x,
    host_experts,
    host_weights,
    bus_lead,
    bus_share,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    USED: tl.constexpr,
    USED_BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    await_inputs(PDL)
    token, rank, column = tl.program_id(0), tl.arange(0, USED_BLOCK), tl.arange(0, BLOCK)
    job, real = token * USED + rank, rank < USED
    live = real & (tl.load(places + 4 * token + 3) != PADDING_END)
    expert = tl.load(chosen + job, mask=real, other=0)
    cold = (live & (tl.load(hot_slot + expert) < 0)).to(tl.int32)
    fetched = (bus_lead + tl.sum(cold) * bus_share + 0.5).to(tl.int32)
    handed = (cold != 0) & (tl.cumsum(cold, 0) > fetched)
    tl.store(kept + job, tl.where(handed, -1, expert), mask=real)
    tl.store(host_experts + job, tl.where(handed, expert, -1), mask=real)
    tl.store(host_weights + job, tl.load(weights + job, mask=real), mask=real)
    values = tl.load(x + token * WIDTH + column, mask=column < WIDTH)
    tl.store(host_x + token * WIDTH + column, values.to(tl.float32), mask=column < WIDTH)
    one = tl.full((USED_BLOCK,), 1, tl.int64)
    tl.atomic_add(uses + expert, one, mask=live, sem="relaxed")
    tl.atomic_add(lookups + cold, one, mask=live, sem="relaxed")


@triton.jit
def take_back_kernel(
    kept, host_outputs, outputs, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
):
    await_inputs(PDL)
    job, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if tl.load(kept + job) < 0:
        values = tl.load(host_outputs + job * WIDTH + column, mask=column < WIDTH)
        tl.store(outputs + job * WIDTH + column, values, mask=column < WIDTH)


def hand_over(
    launch: Launcher,
    handover: Handover,
    x: Tensor,
    routing: Routing,
    residency: Residency,
    step: Step,
    bus: BusPart,
) -> Tensor:
    """Write the CPU's jobs into `handover`, and count the step's uses, hits and misses.

    Returns the experts that the GPU keeps, i32 [tokens, used], with -1 for the CPU's jobs.
    """
    (num_tokens, width), used = x.shape, routing.experts.shape[1]
    kept = launch.empty(num_tokens, used, dtype=torch.int32)
    launch(
        hand_over_kernel,
        (num_tokens,),
        x,
        routing.experts,
        routing.weights,
        step.places,
        residency.hot_slot,
        residency.uses,
        residency.lookups,
        kept,
        handover.x,
        handover.experts,
        handover.weights,
        bus.lead,
        bus.share,
        WIDTH=width,
        BLOCK=triton.next_power_of_2(width),
        USED=used,
        USED_BLOCK=triton.next_power_of_2(used),
    )
    return kept


def take_back(launch: Launcher, handover: Handover, kept: Tensor, outputs: Tensor) -> None:
    """Copy the CPU's results into `outputs`, f32 [tokens, used, D], for the jobs that it took."""
    width = outputs.shape[2]
    grid = (kept.numel(), triton.cdiv(width, COLUMNS))
    launch(take_back_kernel, grid, kept, handover.outputs, outputs, WIDTH=width, BLOCK=COLUMNS)
