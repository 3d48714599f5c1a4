"""Kernels of expert offload that plan which experts move to which expert slots.

A hot expert has a *hot slot*, which it keeps between steps. A cold one borrows a *staging slot* for
one *tranche* of a step: as many of its moves as a staging area holds. The kernels run inside CUDA
graphs, so a miss needs no round trip to the host. Those of `transfers.py` carry the plans out.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from finback.ops.operands import Step
from finback.ops.triton.kv_cache import is_live
from finback.ops.triton.launcher import Launcher
from finback.ops.triton.primitives import await_inputs
from finback.ops.triton.routing import count_live_jobs

DECAY = 0.98  # of an expert's heat in a step: a use is half forgotten after 34 steps
HORIZON_STEPS = 4096  # after so many, one of its recent uses counts for about a third
PROMPT_WEIGHT = 1 / 8  # of a prompt's token among the recent uses, against a decoded one
ACCURACY_DECAY = tl.constexpr(0.97)  # the weight of earlier predictions against the latest
NO_ANCHORS = 2**30  # beyond every expert slot


class Costs(NamedTuple):
    """The seconds by which a step's misses are divided between the bus and the CPU."""

    fetching: float = 0.0  # one expert over the bus; at 0, the bus takes every miss
    starting: float = 1.0  # any request to the CPU
    per_expert: float = 0.0
    per_job: float = 0.0
    slowdown: float = 1.0  # a factor on the CPU's three, which follows its times as it runs


FETCHING, STARTING, PER_EXPERT, PER_JOB, SLOWDOWN = map(tl.constexpr, range(len(Costs._fields)))


class Staging(NamedTuple):
    """The expert slots that a step's tranches take turns in."""

    even: int  # the first slot of tranches 0, 2, ...
    odd: int
    room: int  # the slots of a tranche


@dataclass(frozen=True)
class Residency:
    """The record of where one layer's experts are. It lives on the device and changes there."""

    hot_slot: Tensor  # i32 [experts]: each expert's hot slot, or -1 if it is cold
    host_slot: Tensor  # i32 [experts]: its place in pinned memory, or -1
    heat: Tensor  # f32 [experts]: its uses in the last few dozen small steps
    recent: Tensor  # f32 [experts]: those in the last few thousand, and in prompts
    uses: Tensor  # i64 [experts]: all uses
    lookups: Tensor  # i64 [4]: hits, misses, and of those the CPU's and the disk's
    on_cpu: Tensor  # i32 [experts]: the host slots of those that the CPU computes, among -1s
    cpu_seconds: Tensor  # f32 [1]: what those should take, or 0 if there are none
    costs: Tensor  # f32: the `Costs`, which all layers share
    slots: Tensor  # i32 [tranches, experts + 1]: each one's `Experts.slots`; the first has hits
    moves: Tensor  # i32 [1 + 2 * experts]: a count, then that many pairs of expert and expert slot
    prefetch: Tensor  # i32 [4]: like `moves`, with 0 or 1; then the hot slot it won, or -1
    accuracy: Tensor  # f32 [1]: the share of recent predictions that were right, fetched or not
    vacant: Tensor  # i32 [experts]: the hot slots that hold no expert and are not lent, among -1s
    anchors: int = NO_ANCHORS  # the experts in hot slots from this one on are never evicted


@triton.jit
def first_best(candidates, values, expert):
    """The highest value among the candidates, and the first expert that has it."""
    best = tl.max(tl.where(candidates, values, float("-inf")))
    return best, tl.min(tl.where(candidates & (values == best), expert, expert.shape[0]))


@triton.jit(do_not_specialize=["staging"])
def prefetch_plan_kernel(
    likely,
    places,
    hot_slot,
    host_slot,
    accuracy,
    prefetch,
    staging,
    min_accuracy,
    USED: tl.constexpr,
    PDL: tl.constexpr,
):
    await_inputs(PDL)
    first_cold = tl.full((), -1, tl.int32)
    for nth in tl.static_range(USED):
        expert = tl.load(likely + nth)
        pinned_only = (tl.load(hot_slot + expert) < 0) & (tl.load(host_slot + expert) >= 0)
        first_cold = tl.where((first_cold < 0) & pinned_only, expert, first_cold)
    first_cold = tl.where(is_live(places, 0), first_cold, -1)
    tl.store(prefetch, ((first_cold >= 0) & (tl.load(accuracy) >= min_accuracy)).to(tl.int32))
    tl.store(prefetch + 1, first_cold)
    tl.store(prefetch + 2, staging)


@triton.jit
def _cpu_costs(costs, able, wanted):
    """The CPU's seconds for each expert that it is `able` to take, and 0 for the others."""
    seconds = tl.load(costs + PER_EXPERT) + tl.load(costs + PER_JOB) * wanted
    return tl.where(able, seconds, 0.0)


@triton.jit(
    do_not_specialize=[
        *("tokens", "even", "odd", "room", "tranches"),
        *("anchors", "adapts", "predicted", "most_cpu_jobs"),
    ]
)
def plan_kernel(
    chosen,
    places,
    hot_slot,
    host_slot,
    heat,
    recent,
    uses,
    lookups,
    on_cpu,
    cpu_seconds,
    costs,
    slots,
    moves,
    prefetch,
    accuracy,
    vacant,
    tokens,
    even,
    odd,
    room,
    tranches,
    anchors,
    adapts,
    predicted,
    most_cpu_jobs,
    decay,
    fading,
    EXPERTS: tl.constexpr,
    SLOTS_STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
    USED: tl.constexpr,
    PDL: tl.constexpr,
):
    """Plan the moves of the experts that a step's tokens have chosen, but for padding.

    The hottest misses take the bus, until the CPU would finish the others first. A prefetch only
    changes how its expert arrives, and takes that from neither.
    """
    await_inputs(PDL)
    prediction = tl.where(predicted != 0, tl.load(prefetch + 1), -1)
    early = tl.where(tl.load(prefetch) != 0, prediction, -1)  # on its way to the prefetch slot
    early_slot = tl.load(prefetch + 2)
    expert = tl.arange(0, BLOCK)
    real, live = expert < EXPERTS, is_live(places, 0)
    wanted = tl.zeros((BLOCK,), tl.int32)
    for token in range(tokens):
        counts = is_live(places, token)
        for nth in tl.static_range(USED):
            wanted += ((expert == tl.load(chosen + token * USED + nth)) & counts).to(tl.int32)
    hot_slots = tl.load(hot_slot + expert, mask=real, other=-1)
    host_slots = tl.load(host_slot + expert, mask=real, other=-1)
    heats = tl.load(heat + expert, mask=real, other=0.0) * decay + wanted
    recents = tl.load(recent + expert, mask=real, other=0.0) * fading + wanted
    # Routing repeats over a few tokens, and is skewed over thousands. Both count equally.
    worth = heats + recents * ((1 - fading) / (1 - decay))
    missing = (wanted > 0) & (hot_slots < 0)
    misses, adapting = tl.sum(missing.to(tl.int32)), live & (adapts != 0)
    unpinned = tl.sum((missing & (host_slots < 0)).to(tl.int32))

    late_misses = missing & (expert != early)
    able = late_misses & (host_slots >= 0) & (wanted <= most_cpu_jobs)
    on_bus, cpu_costs = tl.sum((late_misses & ~able).to(tl.int32)), _cpu_costs(costs, able, wanted)
    starting, fetching = tl.load(costs + STARTING), tl.load(costs + FETCHING)
    fetching /= tl.load(costs + SLOWDOWN)

    current, count, won = hot_slots, tl.full((), 0, tl.int32), tl.full((), -1, tl.int32)
    vacancies = tl.load(vacant + expert, mask=real, other=-1)
    tranche_of, admissions = tl.zeros((BLOCK,), tl.int32), tl.full((), 0, tl.int32)
    for _ in range(misses):
        hottest, incoming = first_best(missing, worth, expert)
        missing &= expert != incoming
        evictable = (hot_slots >= 0) & (hot_slots < anchors) & (wanted == 0)
        coolest, outgoing = first_best(evictable, -worth, expert)
        free = tl.max(vacancies)  # the last one is the least often lent
        # A larger step only fills vacancies, and with its first tranche, which is sent at once.
        admitted = tl.where(
            adapting, (free >= 0) | (-coolest < hottest), (free >= 0) & (count < room)
        )
        # However quick the CPU is, the hot set goes on adapting: by a miss that recurs, or fills.
        due = admitted & (admissions == 0) & ((free >= 0) | (-coolest < hottest - 1))
        choice = tl.max((able & (expert == incoming)).to(tl.int32))
        bus_first = (on_bus + 1) * fetching < starting + tl.sum(tl.where(able, cpu_costs, 0.0))
        if (choice == 0) | due | bus_first:
            able &= expert != incoming
            on_bus += choice
            slot = tl.where(count // room % 2 == 0, even, odd) + count % room
            if admitted:
                outgoing = tl.where(free >= 0, -1, outgoing)
                slot = tl.maximum(free, tl.max(tl.where(expert == outgoing, hot_slots, -1)))
                vacancies = tl.where(vacancies == slot, -1, vacancies)
                hot_slots = tl.where(
                    expert == incoming, slot, tl.where(expert == outgoing, -1, hot_slots)
                )
                current = tl.where(expert == outgoing, -1, current)
                admissions += 1
            late = incoming != early
            won = tl.where(admitted & (incoming == early), slot, won)
            current = tl.where(expert == incoming, tl.where(late, slot, early_slot), current)
            tranche_of = tl.where((expert == incoming) & late, count // room, tranche_of)
            tl.store(moves + 1 + 2 * count, incoming, mask=late)
            tl.store(moves + 2 + 2 * count, slot, mask=late)
            count += late.to(tl.int32)
    handed = tl.sum(able.to(tl.int32))
    tl.store(on_cpu + expert, tl.where(able, host_slots, -1), mask=real)
    tl.store(cpu_seconds, tl.where(handed > 0, starting + tl.sum(cpu_costs * able), 0.0))
    tl.store(moves, count)
    tl.store(prefetch + 3, won)
    for tranche in range(tranches):
        row = slots + tranche * SLOTS_STRIDE
        tl.store(row + expert, tl.where(tranche_of == tranche, current, -1), mask=real)
    tl.debug_barrier()
    tl.store(hot_slot + expert, hot_slots, mask=real)
    tl.store(vacant + expert, vacancies, mask=real)
    if adapting:
        used, field = tl.load(uses + expert, real), tl.arange(0, 4)
        counted, hits = tl.load(lookups + field), tl.sum((wanted > 0).to(tl.int32)) - misses
        counted += tl.where(
            field < 2, tl.where(field == 0, hits, misses), tl.where(field == 2, handed, unpinned)
        )
        right = tl.sum(((expert == prediction) & (wanted > 0)).to(tl.float32))
        new_accuracy = ACCURACY_DECAY * (tl.load(accuracy) - right) + right
        tl.debug_barrier()
        tl.store(accuracy, new_accuracy, mask=prediction >= 0)
        tl.store(heat + expert, heats, mask=real)
        tl.store(recent + expert, recents, mask=real)
        tl.store(uses + expert, used + wanted, mask=real)
        tl.store(lookups + field, counted)


@triton.jit(do_not_specialize=["even", "odd", "room", "tranches"])
def plan_all_kernel(
    places,
    hot_slot,
    on_cpu,
    slots,
    moves,
    even,
    odd,
    room,
    tranches,
    EXPERTS: tl.constexpr,
    SLOTS_STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    """Plan to stage every cold expert. The bus waits for this, so it takes no loop over them."""
    await_inputs(PDL)
    expert = tl.arange(0, BLOCK)
    real = expert < EXPERTS
    hot_slots = tl.load(hot_slot + expert, mask=real, other=0)
    cold = (hot_slots < 0) & is_live(places, 0)
    move = tl.maximum(tl.cumsum(cold.to(tl.int32), 0) - 1, 0)
    staged = tl.where(move // room % 2 == 0, even, odd) + move % room
    tl.store(moves, tl.sum(cold.to(tl.int32)))
    tl.store(moves + 1 + 2 * move, expert, mask=cold)
    tl.store(moves + 2 + 2 * move, staged, mask=cold)
    tl.store(on_cpu + expert, -1, mask=real)
    current, tranche_of = tl.where(cold, staged, hot_slots), tl.where(cold, move // room, 0)
    for tranche in range(tranches):
        row = slots + tranche * SLOTS_STRIDE
        tl.store(row + expert, tl.where(tranche_of == tranche, current, -1), mask=real)


@triton.jit(do_not_specialize=["jobs"])
def count_uses_kernel(
    chosen,
    places,
    recent,
    uses,
    jobs,
    fading,
    weight,
    USED: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    await_inputs(PDL)
    expert, count = tl.program_id(0), count_live_jobs(chosen, places, jobs, USED, BLOCK)
    recents, used = tl.load(recent + expert), tl.load(uses + expert)
    tl.debug_barrier()
    tl.store(recent + expert, recents * fading + weight * count, mask=is_live(places, 0))
    tl.store(uses + expert, used + count)


def plan_prefetch(
    launch: Launcher,
    residency: Residency,
    likely: Tensor,
    step: Step,
    staging: int,
    min_accuracy: float,
) -> None:
    """Plan to prefetch the first cold, pinned expert of `likely` [1, used] into slot `staging`.

    Below `min_accuracy` the prediction is only scored, and nothing is fetched.
    """
    launch(
        prefetch_plan_kernel,
        (1,),
        likely,
        step.places,
        residency.hot_slot,
        residency.host_slot,
        residency.accuracy,
        residency.prefetch,
        staging,
        min_accuracy,
        USED=likely.shape[1],
        num_warps=1,
    )


def plan_moves(
    launch: Launcher,
    residency: Residency,
    chosen: Tensor,
    step: Step,
    staging: Staging,
    tranches: int,
    *,
    adapts: bool,
    predicted: bool = False,
    most_cpu_jobs: int = 0,
) -> None:
    """Give an expert slot to each cold expert in `chosen` [T, used].

    A miss takes a vacant hot slot, or when the step adapts, that of a cooler expert that the step
    does not use. Any other miss borrows a staging slot. The `tranches` must hold every miss. If
    `plan_prefetch` ran for this step, the expert that it moves is used where it lands, in the first
    tranche, and `promote` must follow. A pinned miss with at most `most_cpu_jobs` may instead be
    left to the CPU, and then has no expert slot.
    """
    assert 0 < tranches <= len(residency.slots)
    experts = len(residency.hot_slot)
    launch(
        plan_kernel,
        (1,),
        chosen,
        step.places,
        residency.hot_slot,
        residency.host_slot,
        residency.heat,
        residency.recent,
        residency.uses,
        residency.lookups,
        residency.on_cpu,
        residency.cpu_seconds,
        residency.costs,
        residency.slots,
        residency.moves,
        residency.prefetch,
        residency.accuracy,
        residency.vacant,
        len(chosen),
        *staging,
        tranches,
        residency.anchors,
        int(adapts),
        int(predicted),
        most_cpu_jobs,
        DECAY,
        1 - 1 / HORIZON_STEPS,
        EXPERTS=experts,
        SLOTS_STRIDE=residency.slots.stride(0),
        BLOCK=triton.next_power_of_2(experts),
        USED=chosen.shape[1],
        num_warps=1,
    )


def plan_all(
    launch: Launcher, residency: Residency, step: Step, staging: Staging, tranches: int
) -> None:
    """Give a staging slot to every cold expert, unless the step is all padding."""
    assert 0 < tranches <= len(residency.slots)
    experts = len(residency.hot_slot)
    launch(
        plan_all_kernel,
        (1,),
        step.places,
        residency.hot_slot,
        residency.on_cpu,
        residency.slots,
        residency.moves,
        *staging,
        tranches,
        EXPERTS=experts,
        SLOTS_STRIDE=residency.slots.stride(0),
        BLOCK=triton.next_power_of_2(experts),
        num_warps=1,
    )


def count_uses(launch: Launcher, residency: Residency, chosen: Tensor, step: Step) -> None:
    """Count the choices [T, used] of a step that does not adapt, so that the tiers follow them."""
    launch(
        count_uses_kernel,
        (len(residency.uses),),
        chosen,
        step.places,
        residency.recent,
        residency.uses,
        chosen.numel(),
        (1 - 1 / HORIZON_STEPS) ** (PROMPT_WEIGHT * len(chosen)),
        PROMPT_WEIGHT,
        USED=chosen.shape[1],
        BLOCK=2048,
        num_warps=8,
    )
