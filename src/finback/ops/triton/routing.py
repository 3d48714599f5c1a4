"""MoE routing: selects each token's top-k experts, and groups the resulting jobs by expert.

Job `token * used + choice` is one token's pass through one of its experts. Grouping them into
blocks for `gemm.py` does the work of vLLM's `moe_align_block_size`.
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.core.config import Config
from finback.ops.operands import Experts, Router, Routing
from finback.ops.triton import vectors
from finback.ops.triton.kv_cache import is_live
from finback.ops.triton.launcher import Launcher
from finback.ops.triton.primitives import await_inputs


@triton.jit
def _score(logits):
    """Returns the router's scores, sqrt(softplus(logits))."""
    return tl.sqrt_rn(tl.maximum(logits, 0.0) + vectors.log1p(tl.exp(-tl.abs(logits))))


@triton.jit
def route_kernel(
    logits,
    bias,
    table,
    tokens,
    experts,
    weights,
    scale,
    EXPERTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    USED: tl.constexpr,
    USED_BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    """Selects one token's experts, by the top-k of score + `bias` or else from the hash `table`.

    Their weights are their scores without the bias, normalised to sum to `scale`.
    """
    token, choice = tl.program_id(0).to(tl.int64), tl.arange(0, USED_BLOCK)
    expert = tl.arange(0, EXPERT_BLOCK)
    if bias is not None:
        biases = tl.load(bias + expert, mask=expert < EXPERTS, other=0.0)
    await_inputs(PDL)
    logits += token * EXPERTS
    if bias is None:
        chosen = tl.load(
            table + tl.load(tokens + token) * USED + choice, mask=choice < USED, other=0
        )
    else:
        scores = _score(tl.load(logits + expert, mask=expert < EXPERTS, other=0.0))
        # On integers, even NaN scores yield distinct experts that exist.
        ordinals = tl.where(expert < EXPERTS, vectors.ordered(scores + biases), 0)
        chosen = tl.zeros((USED_BLOCK,), tl.int32)
        for i in tl.static_range(USED):
            best = tl.min(tl.where(ordinals == tl.max(ordinals), expert, EXPERT_BLOCK))
            chosen = tl.where(choice == i, best, chosen)
            ordinals = tl.where(expert == best, 0, ordinals)
    routing_weights = tl.where(choice < USED, _score(tl.load(logits + chosen)), 0.0)
    routing_weights = scale * routing_weights / (tl.sum(routing_weights) + 1e-20)
    tl.store(experts + token * USED + choice, chosen, mask=choice < USED)
    tl.store(weights + token * USED + choice, routing_weights, mask=choice < USED)


@triton.jit
def _own_jobs(experts, first, jobs, BLOCK: tl.constexpr):
    """Returns BLOCK job numbers from `first` on, and 1 for each that uses this program's expert."""
    job = first + tl.arange(0, BLOCK)
    own = tl.load(experts + job, mask=job < jobs, other=-1) == tl.program_id(0)
    return job, own.to(tl.int32)


@triton.jit
def count_live_jobs(experts, places, jobs, USED: tl.constexpr, BLOCK: tl.constexpr):
    """Counts the jobs of this program's expert, but for those of padding."""
    count = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, jobs, BLOCK):
        job, own = _own_jobs(experts, first, jobs, BLOCK)
        if places is not None:
            own &= is_live(places, tl.minimum(job, jobs - 1) // USED).to(tl.int32)
        count += own
    return tl.sum(count)


@triton.jit(do_not_specialize=["jobs", "most"])
def divide_kernel(
    experts,
    places,
    slots,
    rare,
    common,
    jobs,
    most,
    USED: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    """Each program puts its expert's slot in one table, and -1 in the other."""
    await_inputs(PDL)
    expert, count = tl.program_id(0), count_live_jobs(experts, places, jobs, USED, BLOCK)
    slot = tl.where(expert < tl.num_programs(0) - 1, expert, -1)
    if slots is not None:
        slot = tl.load(slots + expert)
    tl.store(rare + expert, tl.where(count <= most, slot, -1))
    tl.store(common + expert, tl.where(count <= most, -1, slot))


@triton.jit(do_not_specialize=["jobs"])
def count_kernel(experts, counts, jobs, BLOCK: tl.constexpr, PDL: tl.constexpr):
    """Counts the jobs of each expert into i32 [experts], one program for each."""
    await_inputs(PDL)
    tl.store(counts + tl.program_id(0), count_live_jobs(experts, None, jobs, 1, BLOCK))


@triton.jit(do_not_specialize=["jobs", "blocks"])
def list_kernel(
    experts,
    counts,
    members,
    job_lists,
    jobs,
    blocks,
    EXPERT_BLOCK: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    """Lists one expert's jobs, in whole blocks that follow those of the experts before it."""
    await_inputs(PDL)
    expert, others = tl.program_id(0), tl.arange(0, EXPERT_BLOCK)
    needed = tl.cdiv(tl.load(counts + others, mask=others < tl.num_programs(0), other=0), SIZE)
    first_block = tl.sum(tl.where(others < expert, needed, 0))
    end = first_block * SIZE
    for first in range(0, jobs, BLOCK):
        job, own = _own_jobs(experts, first, jobs, BLOCK)
        place = end + tl.cumsum(own, 0) - 1
        tl.store(job_lists + place, job, mask=own != 0)
        tl.store(members + place // SIZE, expert, mask=(own != 0) & (place % SIZE == 0))
        end += tl.sum(own)
    padding = end + tl.arange(0, SIZE)
    tl.store(job_lists + padding, -1, mask=padding < tl.cdiv(end, SIZE) * SIZE)
    unused = tl.sum(needed) + expert  # there are never more unused blocks than experts
    tl.store(members + unused, -1, mask=unused < blocks)


def route(
    launch: Launcher, config: Config, logits: Tensor, router: Router, tokens: Tensor
) -> Routing:
    """Implements `Ops.route`, for logits f32 [T, experts] and token ids i32 [T]."""
    shape, experts = (len(logits), config.experts_used), logits.shape[1]
    routing = Routing(launch.empty(*shape, dtype=torch.int32), launch.empty(*shape))
    launch(
        route_kernel,
        (len(logits),),
        logits,
        router.bias,
        router.table,
        tokens,
        routing.experts,
        routing.weights,
        config.route_scale,
        EXPERTS=experts,
        EXPERT_BLOCK=triton.next_power_of_2(experts),
        USED=config.experts_used,
        USED_BLOCK=triton.next_power_of_2(config.experts_used),
        num_warps=1,
    )
    return routing


def divide_by_jobs(
    launch: Launcher, experts: Experts, chosen: Routing, most: int
) -> tuple[Experts, Experts]:
    """Returns the experts that have at most so many jobs, and the others, each by its `slots`."""
    rare, common = (launch.empty(experts.count + 1, dtype=torch.int32) for _ in range(2))
    launch(
        divide_kernel,
        (experts.count + 1,),
        chosen.experts,
        chosen.places,
        experts.slots,
        rare,
        common,
        chosen.experts.numel(),
        most,
        USED=chosen.experts.shape[1],
        BLOCK=2048,
        num_warps=8,
    )
    return replace(experts, slots=rare), replace(experts, slots=common)


def group_by_expert(
    launch: Launcher, experts: Tensor, count: int, size: int
) -> tuple[Tensor, Tensor]:
    """Groups the jobs of i32 [T, used] expert ids, each below `count`, into blocks of one expert.

    Returns each block's expert, i32 [blocks], and its jobs, i32 [blocks, size]. Unused blocks and
    padding are -1.
    """
    jobs = experts.numel()
    blocks = jobs // size + min(count, jobs)
    counts = launch.empty(count, dtype=torch.int32)
    members = launch.empty(blocks, dtype=torch.int32)
    job_lists = launch.empty(blocks, size, dtype=torch.int32)
    launch(count_kernel, (count,), experts, counts, jobs, BLOCK=2048, num_warps=8)
    launch(
        list_kernel,
        (count,),
        experts,
        counts,
        members,
        job_lists,
        jobs,
        blocks,
        EXPERT_BLOCK=triton.next_power_of_2(count),
        SIZE=size,
        BLOCK=2048,
        num_warps=16,  # with fewer, each thread's many scans follow one another
    )
    return members, job_lists
