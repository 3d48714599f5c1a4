"""What the kernels need to know of a GPU, and the one place that launches them."""

import ast
import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import triton
from triton.runtime.jit import JITCallable

from finback.core.progress import Progress
from finback.ops.triton.tunables import Tunables


@dataclass(frozen=True)
class Target:
    """The features of a GPU that choose the kernels' instructions and tile sizes."""

    ptx: bool  # NVIDIA: inline assembly may stand in for portable expressions
    dependent_launch: bool  # PDL: a kernel may start while the one before it finishes
    fp8: bool  # an instruction converts FP8 to f16
    hopper_kernels: bool  # the Gluon kernels stand in for their portable twins
    # Whether to use the tiles tuned on Hopper, and not those that fit 64 KiB. A B200 has as much
    # shared memory, but keeps their accumulators in its tensor memory, which they overflow.
    hopper_tiles: bool
    mmas_agree: bool  # the GEMV's and the GEMM's MMA instructions were seen to give equal bits
    amd: bool = False  # the kernels in `*_amd.py` multiply by the weights
    rdna: bool = False  # an MMA's operands take up to four times the registers that they do on CDNA

    @classmethod
    def of(cls, device: torch.device) -> "Target":
        if device.type != "cuda":
            return cls.named(device.type, None)
        with torch.cuda.device(device):
            target = triton.runtime.driver.active.get_current_target()
        return cls.named(target.backend, target.arch)

    @classmethod
    def named(cls, backend: str, arch: Any) -> "Target":
        """Returns the target for one of Triton's backends and architectures, such as "cuda", 90."""
        if backend != "cuda":
            return cls(
                ptx=False,
                dependent_launch=False,
                fp8=False,
                hopper_kernels=False,
                hopper_tiles=False,
                mmas_agree=False,
                amd=backend == "hip",
                rdna=backend == "hip" and arch.startswith("gfx1"),
            )
        return cls(
            ptx=True,
            dependent_launch=arch >= 90,
            fp8=arch >= 89,
            hopper_kernels=arch == 90,
            hopper_tiles=arch == 90,
            mmas_agree=arch == 90,
        )


def _parse_one_at_a_time() -> None:
    """Puts a lock around Triton's parser, which every compiling thread calls.

    Before 3.11.8, Python's `ast.parse` fails if a garbage collection inside it lets another thread
    in (gh-106905). A load would take that for a fault of the card's kernels, and remember it.
    """
    parse, parsing = JITCallable.parse, threading.Lock()

    def parse_alone(function: JITCallable) -> ast.Module:
        with parsing:
            tree: ast.Module = parse(function)
        return tree

    JITCallable.parse = parse_alone


if sys.version_info < (3, 11, 8):
    _parse_one_at_a_time()


class Launcher:
    """Launches kernels and allocates their scratch on one device, or only compiles them."""

    def __init__(self, target: Target, device: torch.device) -> None:
        self.target = target
        self.device = device
        self.tunables = Tunables()
        self.compile_only = False
        self.multiprocessors = 1  # the size of a grid whose programs each stay on one
        if device.type == "cuda":
            self.multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
        # Offers scratch in memory that an expert cache has lent, or None to leave it to torch.
        self.lender: Callable[[tuple[int, ...], torch.dtype], torch.Tensor | None] | None = None

    def __call__(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        """Launches a kernel, which must take `PDL` and await its inputs before using them."""
        if self.target.dependent_launch:
            options["launch_pdl"] = True
        options["PDL"] = self.target.dependent_launch
        # Triton 3.9 warns that it will stop fusing multiplies and adds unless it is asked to.
        kernel.run(*args, grid=grid, warmup=self.compile_only, enable_fp_fusion=True, **options)

    def registers(self, limit: int) -> dict[str, int]:
        """Returns the launch option that allows each thread `limit` registers, on NVIDIA.

        Given no allowance, ptxas saves registers by issuing each load just before its use.
        """
        return {"maxnreg": limit} if self.target.ptx else {}

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        # While compiling no kernel fills it, and torch may go on to index by its values.
        if self.lender and (lent := self.lender(shape, dtype)) is not None:
            return lent.zero_() if self.compile_only else lent
        allocate = torch.zeros if self.compile_only else torch.empty
        return allocate(shape, dtype=dtype, device=self.device)

    @contextmanager
    def compiling(self, progress: Progress) -> Iterator[None]:
        """Makes each launch inside only queue its kernel's compilation, which uses all cores."""
        with (
            ThreadPoolExecutor(os.cpu_count(), "finback-compile") as threads,
            # If the mode raised an error itself it would stay on, and fail every later model.
            triton.AsyncCompileMode(threads, ignore_errors=True) as queued,
        ):
            self.compile_only = True
            try:
                yield
            finally:
                self.compile_only = False
            for done, compiled in enumerate(as_completed(queued.raw_futures), start=1):
                compiled.result()
                progress("Compiling kernels", done, len(queued.raw_futures))
