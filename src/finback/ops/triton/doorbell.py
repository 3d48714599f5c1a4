"""The GPU's side of a doorbell (`ops/doorbell.py`): it asks for work, and awaits the answer.

Both are kernels, so a CUDA graph holds them, and a layer that asks for nothing waits for nothing.
An atomic of system scope on a word of the GPU's own orders the request and the answer with their
data. The words in host memory take only plain loads and stores, which every bus carries.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.ops import doorbell
from finback.ops.triton.launcher import Launcher
from finback.ops.triton.primitives import await_inputs

# The watchdog. A poll crosses the bus and back in a microsecond or two, so this is about a minute.
MAX_POLLS = 50_000_000
BLOCK = 1024  # of a request's numbers for a program

RUNG, LAYER, COUNT = map(tl.constexpr, (doorbell.RUNG, doorbell.LAYER, doorbell.COUNT))
GAVE_UP, ANSWERED = tl.constexpr(doorbell.GAVE_UP), tl.constexpr(doorbell.ANSWERED)
NANOSECONDS, FIRST_SPARE = tl.constexpr(doorbell.NANOSECONDS), tl.constexpr(doorbell.FIRST_SPARE)
# The words on the device.
RINGS, AWAITED, BROKEN, FINISHED = map(tl.constexpr, range(4))


@dataclass(frozen=True)
class Doorbell:
    """A doorbell's words in pinned memory, and what the GPU remembers of it."""

    words: Tensor  # i64 [doorbell.WORDS]
    state: Tensor  # i64 [4] on the device

    @classmethod
    def over(cls, words: Tensor, device: torch.device) -> "Doorbell":
        return cls(words, torch.zeros(4, dtype=torch.int64, device=device))

    @property
    def gave_up(self) -> bool:
        """Whether a wait has run out. What the GPU computed from then on is junk."""
        return bool(self.words.numpy()[doorbell.GAVE_UP])

    def broken(self) -> Tensor:
        """`gave_up` on the device, as bool [1], at this point of the current CUDA stream."""
        return self.state[BROKEN.value, None] != 0


@triton.jit
def ring(bell, state, layer, count):
    """Ring once every program of the kernel has called this, and so has written its part."""
    tl.debug_barrier()
    finished = tl.atomic_add(state + FINISHED, 1, sem="acq_rel", scope="sys") + 1
    if finished == tl.num_programs(0):
        tl.store(state + FINISHED, 0)
        tl.store(bell + LAYER, layer)
        tl.store(bell + COUNT, count)
        tl.debug_barrier()
        tl.store(bell + RUNG, tl.atomic_add(state + RINGS, 1, sem="acq_rel", scope="sys") + 1)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["numbers"])
def ring_with_kernel(bell, state, numbers, request, count, BLOCK: tl.constexpr, PDL: tl.constexpr):
    await_inputs(PDL)
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(request + index, tl.load(numbers + index, mask=index < count), mask=index < count)
    ring(bell, state, 0, count)


@triton.jit(do_not_specialize=["max_polls"])
def await_answer_kernel(bell, state, max_polls, PDL: tl.constexpr):
    await_inputs(PDL)
    rung = tl.load(state + RINGS)
    if tl.load(state + AWAITED) != rung:
        polls = tl.where(tl.load(state + BROKEN) != 0, max_polls, 0)
        while (tl.load(bell + ANSWERED, volatile=True) != rung) & (polls < max_polls):
            polls += 1
        if polls == max_polls:
            tl.store(state + BROKEN, 1)
            tl.store(bell + GAVE_UP, 1)
        tl.debug_barrier()
        tl.atomic_xchg(state + AWAITED, rung, sem="acq_rel", scope="sys")


def ring_with(launch: Launcher, bell: Doorbell, numbers: Tensor, request: Tensor) -> None:
    """Copy i32 [n] to the start of the pinned `request`, and ring. No request may be open."""
    count = len(numbers)
    assert 0 < count <= len(request)
    operands = bell.words, bell.state, numbers.contiguous(), request, count
    launch(ring_with_kernel, (triton.cdiv(count, BLOCK),), *operands, BLOCK=BLOCK)


def await_answer(launch: Launcher, bell: Doorbell) -> None:
    """Hold the current CUDA stream until the last request, if there is a new one, is answered."""
    launch(await_answer_kernel, (1,), bell.words, bell.state, MAX_POLLS, num_warps=1)
