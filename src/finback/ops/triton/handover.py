"""Kernels that hand some of a step's jobs to the CPU, and take their outputs back.

A job is one token's use of one routed expert. The kernels write and read pinned host memory
themselves, and `plan_moves` has chosen the CPU's experts.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from finback.ops.operands import Routing
from finback.ops.triton.doorbell import NANOSECONDS, Doorbell, await_answer, ring
from finback.ops.triton.kv_cache import is_live
from finback.ops.triton.launcher import Launcher
from finback.ops.triton.primitives import await_inputs
from finback.ops.triton.residency import SLOWDOWN, Residency

COLUMNS = 1024  # that a program takes back
# The CPU's slowdown follows each request's time by this much. With no request it drifts back to 1,
# or a CPU that was busy once would never be tried again.
FOLLOWING, DRIFT = tl.constexpr(1 / 32), tl.constexpr(1 / 1024)
MAX_SLOWDOWN = tl.constexpr(32.0)


@dataclass(frozen=True)
class Handover:
    """The pinned buffers through which the GPU and the CPU pass jobs. All layers share them."""

    bell: Doorbell
    x: Tensor  # f32 [tokens, D]
    members: Tensor  # i32 [tokens, used]: the host slots of the CPU's jobs, and -1 for the others
    weights: Tensor  # f32 [tokens, used]
    outputs: Tensor  # f32 [tokens, used, D]


@triton.jit(do_not_specialize=["layer"])
def hand_over_kernel(
    x,
    chosen,
    weights,
    places,
    on_cpu,
    cpu_seconds,
    host_x,
    host_members,
    host_weights,
    bell,
    state,
    layer,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    USED: tl.constexpr,
    USED_BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    await_inputs(PDL)
    if tl.load(cpu_seconds) > 0:
        token, nth, column = tl.program_id(0), tl.arange(0, USED_BLOCK), tl.arange(0, BLOCK)
        job, real = token * USED + nth, nth < USED
        expert = tl.load(chosen + job, mask=real, other=0)
        member = tl.load(on_cpu + expert, mask=real & is_live(places, token), other=-1)
        tl.store(host_members + job, member, mask=real)
        tl.store(host_weights + job, tl.load(weights + job, mask=real), mask=real)
        values = tl.load(x + token * WIDTH + column, mask=column < WIDTH)
        tl.store(host_x + token * WIDTH + column, values.to(tl.float32), mask=column < WIDTH)
        ring(bell, state, layer, tl.num_programs(0))


@triton.jit
def take_back_kernel(
    chosen,
    places,
    on_cpu,
    cpu_seconds,
    costs,
    bell,
    host_outputs,
    outputs,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    USED: tl.constexpr,
    PDL: tl.constexpr,
):
    """Each job has a row of programs, and one more row learns how quick the CPU was."""
    await_inputs(PDL)
    job, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if job < tl.num_programs(0) - 1:
        if (tl.load(on_cpu + tl.load(chosen + job)) >= 0) & is_live(places, job // USED):
            values = tl.load(host_outputs + job * WIDTH + column, column < WIDTH, volatile=True)
            tl.store(outputs + job * WIDTH + column, values, mask=column < WIDTH)
    elif tl.program_id(1) == 0:
        expected, slowdown = tl.load(cpu_seconds), tl.load(costs + SLOWDOWN)
        taken = tl.load(bell + NANOSECONDS, volatile=True).to(tl.float32) * 1e-9
        seen = tl.minimum(taken / tl.maximum(expected, 1e-9), MAX_SLOWDOWN)
        change = tl.where(expected > 0, FOLLOWING * (seen - slowdown), DRIFT * (1 - slowdown))
        tl.debug_barrier()
        tl.store(costs + SLOWDOWN, slowdown + change)


def hand_over(
    launch: Launcher,
    handover: Handover,
    x: Tensor,
    routing: Routing,
    residency: Residency,
    layer: int,
) -> None:
    """Write the CPU's jobs into `handover` and ring, if the plan gave it any."""
    (num_tokens, width), used = x.shape, routing.experts.shape[1]
    assert num_tokens <= len(handover.x)
    launch(
        hand_over_kernel,
        (num_tokens,),
        x,
        routing.experts,
        routing.weights,
        routing.places,
        residency.on_cpu,
        residency.cpu_seconds,
        handover.x,
        handover.members,
        handover.weights,
        handover.bell.words,
        handover.bell.state,
        layer,
        WIDTH=width,
        BLOCK=triton.next_power_of_2(width),
        USED=used,
        USED_BLOCK=triton.next_power_of_2(used),
    )


def take_back(
    launch: Launcher, handover: Handover, routing: Routing, residency: Residency, outputs: Tensor
) -> None:
    """Wait for the CPU, and copy the jobs that it took into `outputs`, [tokens, used, D]."""
    _, used, width = outputs.shape
    await_answer(launch, handover.bell)
    launch(
        take_back_kernel,
        (routing.experts.numel() + 1, triton.cdiv(width, COLUMNS)),
        routing.experts,
        routing.places,
        residency.on_cpu,
        residency.cpu_seconds,
        residency.costs,
        handover.bell.words,
        handover.outputs,
        outputs,
        WIDTH=width,
        BLOCK=COLUMNS,
        USED=used,
    )
