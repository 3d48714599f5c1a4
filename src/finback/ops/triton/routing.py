"""Chooses each token's experts, and sorts the resulting jobs by expert."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.core.batch import BATCH_INVARIANT_TOKENS
from finback.core.config import Config
from finback.ops.operands import Router, Routing
from finback.ops.triton import vectors
from finback.ops.triton.launcher import Launcher
from finback.ops.triton.primitives import await_inputs


@triton.jit
def _score(logits):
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
    row, turn = tl.program_id(0).to(tl.int64), tl.arange(0, USED_BLOCK)
    expert = tl.arange(0, EXPERT_BLOCK)
    if bias is not None:
        biases = tl.load(bias + expert, mask=expert < EXPERTS, other=0.0)
    await_inputs(PDL)
    logits += row * EXPERTS
    if bias is None:
        chosen = tl.load(table + tl.load(tokens + row) * USED + turn, mask=turn < USED, other=0)
    else:
        scores = _score(tl.load(logits + expert, mask=expert < EXPERTS, other=0.0))
        # On integers, even NaN scores yield distinct experts that exist.
        ranks = tl.where(expert < EXPERTS, vectors.ordered(scores + biases), 0)
        chosen = tl.zeros((USED_BLOCK,), tl.int32)
        for i in tl.static_range(USED):
            best = tl.min(tl.where(ranks == tl.max(ranks), expert, EXPERT_BLOCK))
            chosen = tl.where(turn == i, best, chosen)
            ranks = tl.where(expert == best, 0, ranks)
    shares = tl.where(turn < USED, _score(tl.load(logits + chosen)), 0.0)
    shares = scale * shares / (tl.sum(shares) + 1e-20)
    tl.store(experts + row * USED + turn, chosen, mask=turn < USED)
    tl.store(weights + row * USED + turn, shares, mask=turn < USED)


@triton.jit
def _own_jobs(experts, first, jobs, BLOCK: tl.constexpr):
    job = first + tl.arange(0, BLOCK)
    own = tl.load(experts + job, mask=job < jobs, other=-1) == tl.program_id(0)
    return job, own.to(tl.int32)


@triton.jit(do_not_specialize=["jobs"])
def count_kernel(experts, counts, jobs, BLOCK: tl.constexpr, PDL: tl.constexpr):
    await_inputs(PDL)
    count = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, jobs, BLOCK):
        _, own = _own_jobs(experts, first, jobs, BLOCK)
        count += own
    tl.store(counts + tl.program_id(0), tl.sum(count))


@triton.jit(do_not_specialize=["jobs", "blocks"])
def list_kernel(
    experts,
    counts,
    members,
    lists,
    jobs,
    blocks,
    EXPERT_BLOCK: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    """Each program lists one expert's jobs, in whole blocks after those of the experts before."""
    await_inputs(PDL)
    expert, others = tl.program_id(0), tl.arange(0, EXPERT_BLOCK)
    needed = tl.cdiv(tl.load(counts + others, mask=others < tl.num_programs(0), other=0), SIZE)
    first_block = tl.sum(tl.where(others < expert, needed, 0))
    end = first_block * SIZE
    for first in range(0, jobs, BLOCK):
        job, own = _own_jobs(experts, first, jobs, BLOCK)
        place = end + tl.cumsum(own, 0) - 1
        tl.store(lists + place, job, mask=own != 0)
        tl.store(members + place // SIZE, expert, mask=(own != 0) & (place % SIZE == 0))
        end += tl.sum(own)
    padding = end + tl.arange(0, SIZE)
    tl.store(lists + padding, -1, mask=padding < tl.cdiv(end, SIZE) * SIZE)
    unused = tl.sum(needed) + expert  # there are never more unused blocks than experts
    tl.store(members + unused, -1, mask=unused < blocks)


@triton.jit(do_not_specialize=["jobs"])
def gather_kernel(
    experts, members, lists, jobs, SIZE: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
):
    """Each job has a block. An expert's first job takes the next ones into its own."""
    await_inputs(PDL)
    own, job = tl.program_id(0), tl.arange(0, BLOCK)
    expert = tl.load(experts + own)
    alike = tl.load(experts + job, mask=job < jobs, other=-1) == expert
    earlier = tl.sum((alike & (job < own)).to(tl.int32))
    tl.store(members + own, tl.where(earlier % SIZE == 0, expert, -1))
    place = tl.cumsum(alike.to(tl.int32), 0) - 1 - earlier
    tl.store(lists + own * SIZE + place, job, mask=alike & (job >= own) & (place < SIZE))
    unused = tl.sum(alike.to(tl.int32)) - earlier + job
    tl.store(lists + own * SIZE + unused, -1, mask=unused < SIZE)


def route(
    launch: Launcher, config: Config, logits: Tensor, router: Router, tokens: Tensor
) -> Routing:
    shape = (len(logits), config.experts_used)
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
        EXPERTS=config.experts,
        EXPERT_BLOCK=triton.next_power_of_2(config.experts),
        USED=config.experts_used,
        USED_BLOCK=triton.next_power_of_2(config.experts_used),
        num_warps=1,
    )
    return routing


def gather_by_expert(launch: Launcher, experts: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """As `group_by_expert`, in one short kernel, for the jobs of a few rows."""
    jobs, most = experts.numel(), triton.next_power_of_2(BATCH_INVARIANT_TOKENS * experts.shape[1])
    members = launch.empty(jobs, dtype=torch.int32)
    lists = launch.empty(jobs, size, dtype=torch.int32)
    launch(
        gather_kernel, (jobs,), experts, members, lists, jobs, SIZE=size, BLOCK=most, num_warps=1
    )
    return members, lists


def group_by_expert(
    launch: Launcher, experts: Tensor, count: int, size: int
) -> tuple[Tensor, Tensor]:
    """Jobs in blocks of one expert: each block's expert or -1, and its `size` jobs or -1."""
    jobs = experts.numel()
    blocks = jobs // size + min(count, jobs)
    counts = launch.empty(count, dtype=torch.int32)
    members = launch.empty(blocks, dtype=torch.int32)
    lists = launch.empty(blocks, size, dtype=torch.int32)
    launch(count_kernel, (count,), experts, counts, jobs, BLOCK=2048)
    launch(
        list_kernel,
        (count,),
        experts,
        counts,
        members,
        lists,
        jobs,
        blocks,
        EXPERT_BLOCK=triton.next_power_of_2(count),
        SIZE=size,
        BLOCK=2048,
    )
    return members, lists
