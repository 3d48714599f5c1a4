"""Kernels for layers whose experts RAM does not hold in full: what it keeps, and what is read.

The table of host slots lives on the device and changes there, in the order of the steps. So the CPU
only reads what it is asked to, and never overwrites an expert that a kernel still needs.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from finback.ops.triton.doorbell import FIRST_SPARE, Doorbell, ring
from finback.ops.triton.launcher import Launcher
from finback.ops.triton.primitives import await_inputs
from finback.ops.triton.residency import Residency, first_best

# A swap costs as much as many misses, so the newcomer must be used clearly more.
MIN_RATIO, MIN_LEAD = 1.5, 8.0


@dataclass(frozen=True)
class Reads:
    """The doorbell for reads, with its tables. All layers share it, and take turns."""

    bell: Doorbell
    requests: Tensor  # i32 [most, 2], pinned: an expert, and the host slot to read it into
    present: Tensor  # i32 [experts] on the device: the host slots of those that need no read
    arriving: Tensor  # the same, for those that have been asked for


@triton.jit(do_not_specialize=["first", "stop", "anchors", "in_step", "layer"])
def ask_kernel(
    moves,
    host_slot,
    hot_slot,
    recent,
    on_cpu,
    prefetch,
    present,
    arriving,
    requests,
    bell,
    state,
    first,
    stop,
    anchors,
    in_step,
    layer,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    await_inputs(PDL)
    expert = tl.arange(0, BLOCK)
    real, moving = expert < EXPERTS, expert < 0
    for move in range(first, tl.minimum(stop, tl.load(moves))):
        moving |= expert == tl.load(moves + 1 + 2 * move)
    held = tl.load(host_slot + expert, mask=real, other=-1)
    tl.store(present + expert, held, mask=real)
    anchored = tl.load(hot_slot + expert, mask=real, other=-1) >= anchors
    worth = tl.where(anchored, -1.0, tl.load(recent + expert, mask=real, other=0.0))
    computing = tl.load(on_cpu + expert, mask=real, other=-1) >= 0
    busy = moving | (in_step != 0) & (computing | (expert == tl.load(prefetch + 1)))

    absent, places = moving & (held < 0), tl.full((BLOCK,), -1, tl.int32)
    reads = tl.sum(absent.to(tl.int32))
    for read in range(reads):
        most, incoming = first_best(absent, worth, expert)
        least, outgoing = first_best((held >= 0) & ~busy, -worth, expert)
        place = FIRST_SPARE - read
        if most > -least:
            place = tl.max(tl.where(expert == outgoing, held, -1))
            held = tl.where(expert == incoming, place, tl.where(expert == outgoing, -1, held))
        places = tl.where(expert == incoming, place, places)
        absent &= expert != incoming
        tl.store(requests + 2 * read, incoming)
        tl.store(requests + 2 * read + 1, place)
    tl.store(arriving + expert, places, mask=real)
    if reads > 0:
        tl.debug_barrier()
        tl.store(host_slot + expert, held, mask=real)
        ring(bell, state, layer, reads)


@triton.jit(do_not_specialize=["anchors", "most"])
def swap_kernel(
    hot_slot,
    recent,
    rising_moves,
    cooled_moves,
    anchors,
    most,
    min_ratio,
    min_lead,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    await_inputs(PDL)
    expert = tl.arange(0, BLOCK)
    real = expert < EXPERTS
    slots = tl.load(hot_slot + expert, mask=real, other=-1)
    uses = tl.load(recent + expert, mask=real, other=0.0)
    anchored, others, count = slots >= anchors, real & (slots < anchors), tl.full((), 0, tl.int32)
    for _ in range(most):
        highest, rising = first_best(others, uses, expert)
        lowest, cooled = first_best(anchored, -uses, expert)
        if highest > min_ratio * -lowest + min_lead:
            anchor = tl.max(tl.where(expert == cooled, slots, -1))
            former = tl.max(tl.where(expert == rising, slots, -1))
            slots = tl.where(expert == rising, anchor, tl.where(expert == cooled, former, slots))
            anchored &= expert != cooled
            others &= expert != rising
            tl.store(rising_moves + 1 + 2 * count, rising)
            tl.store(rising_moves + 2 + 2 * count, anchor)
            tl.store(cooled_moves + 1 + 2 * count, cooled)
            tl.store(cooled_moves + 2 + 2 * count, former)
            count += 1
    tl.debug_barrier()
    tl.store(rising_moves, count)
    tl.store(cooled_moves, count)
    tl.store(hot_slot + expert, slots, mask=real)


def ask(
    launch: Launcher,
    reads: Reads,
    residency: Residency,
    moves: Tensor,
    only: range,
    layer: int,
    *,
    in_step: bool,
) -> None:
    """Ask the CPU to read the experts of some moves that have no host slot, and fill the tables.

    Each takes the host slot of an anchored or a less used expert, or else a spare one. In a step,
    the experts that the CPU is computing or that are being prefetched keep theirs.
    """
    assert len(only) <= len(reads.requests)
    experts = len(residency.hot_slot)
    launch(
        ask_kernel,
        (1,),
        moves,
        residency.host_slot,
        residency.hot_slot,
        residency.recent,
        residency.on_cpu,
        residency.prefetch,
        reads.present,
        reads.arriving,
        reads.requests,
        reads.bell.words,
        reads.bell.state,
        only.start,
        only.stop,
        residency.anchors,
        int(in_step),
        layer,
        EXPERTS=experts,
        BLOCK=triton.next_power_of_2(experts),
        num_warps=1,
    )


def plan_swaps(launch: Launcher, residency: Residency, cooled: Tensor, most: int) -> None:
    """Swap the hot slots of up to so many anchored experts that have cooled, and of rising ones.

    The rising experts' moves go to `residency.moves`, and the others' to `cooled`. A cooled expert
    whose partner had no hot slot moves to slot -1: it only needs a host slot.
    """
    experts = len(residency.hot_slot)
    launch(
        swap_kernel,
        (1,),
        residency.hot_slot,
        residency.recent,
        residency.moves,
        cooled,
        residency.anchors,
        most,
        MIN_RATIO,
        MIN_LEAD,
        EXPERTS=experts,
        BLOCK=triton.next_power_of_2(experts),
        num_warps=1,
    )
