"""Runs kernels, on the threads of torch's own OpenMP pool.

Sharing that pool means that the two never compete for cores, that `torch.set_num_threads` and
OMP_NUM_THREADS govern both, and that any number of Python threads may launch at once.
"""

import ctypes
from array import array
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from finback.core.progress import Progress
from finback.core.user_input import cache_folder
from finback.ops.cpu.compiler import Compiler, Source, passings
from finback.ops.cpu.target import Target
from finback.ops.cpu.team import team_entry
from finback.ops.cpu.writer import ENTRY

MIN_TEAM_WORK = 1 << 20
"""The least work in a launch, in multiplications or the like, that repays waking other threads."""


class Launcher:
    """The registry of a backend's kernels, which lets it compile them all before the first step."""

    def __init__(self, target: Target | None = None) -> None:
        self.compiler = Compiler(target or Target.host(), cache_folder() / "kernels")
        self.kernels: dict[tuple[Any, ...], Kernel] = {}
        self._in_team = team_entry()

    def kernel(self, source: Source, **constants: Any) -> "Kernel":
        """The kernel for a function and its compile-time constants. It is compiled later."""
        key = (source, frozenset(constants.items()))
        if key not in self.kernels:
            self.kernels[key] = Kernel(source, constants, self.compiler, self._in_team)
        return self.kernels[key]

    def threads(self) -> int:
        return torch.get_num_threads() if self._in_team else 1

    def compile(self, progress: Progress) -> None:
        """Loads every registered kernel, and reports progress on those that are not cached."""
        kernels = self.kernels.values()
        new = [each for each in kernels if not self.compiler.is_cached(each.source, each.constants)]
        for done, kernel in enumerate(new, 1):
            kernel.load()
            progress("Compiling kernels", done, len(new))
        for kernel in kernels:
            kernel.load()


class Kernel:
    """A kernel function specialised for its constants, which is called to launch it."""

    def __init__(
        self,
        source: Source,
        constants: Mapping[str, Any],
        compiler: Compiler,
        in_team: Callable[[int, int, int, int], None] | None,
    ) -> None:
        self.source, self.constants = source, constants
        self._compiler, self._in_team = compiler, in_team
        self._senders = [passing.send for passing in passings(source)]
        self._address = 0

    def load(self) -> int:
        """Compiles the kernel or reads it from the cache, once, and returns its address."""
        if not self._address:
            address = self._compiler.load(self.source, self.constants, ENTRY)
            self._call_releasing_gil = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)
            # Taking the GIL back from a busy thread costs more than a short kernel.
            self._call_holding_gil = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(address)
            self._address = address
        return self._address

    def __call__(self, items: int, work: int, *operands: Any) -> None:
        """Runs the kernel on `items` items, and returns when all are done.

        `work` is roughly the multiplications in one item. It decides only whether other threads
        help.
        """
        self.load()
        words = self._words(items, operands)
        block, threads = words.buffer_info()[0], torch.get_num_threads()
        if items * work < MIN_TEAM_WORK:
            self._call_holding_gil(block)
        elif self._in_team and items > 1 and threads > 1:
            # Always the whole team: OpenMP ends the threads that a smaller one leaves out.
            self._in_team(self._address, block, threads, 0)
        else:
            self._call_releasing_gil(block)

    def run_alone(self, *operands: Any) -> None:
        """Runs one item in the calling thread, which lets go of the GIL for however long."""
        self.load()
        words = self._words(1, operands)
        self._call_releasing_gil(words.buffer_info()[0])

    def bind(self, *operands: Any) -> "Bound":
        return Bound(self, self._words(0, operands), operands)

    def _words(self, items: int, operands: tuple[Any, ...]) -> "array[int]":
        words = array("q", (0, items))
        for send, operand in zip(self._senders, operands, strict=True):
            words.extend(send(operand))
        return words


@dataclass(frozen=True)
class Bound:
    """A kernel with fixed operands, for another kernel to launch."""

    kernel: Kernel
    words: "array[int]"  # its argument, with no items
    operands: tuple[Any, ...]  # which the words point into
