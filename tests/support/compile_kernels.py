"""Compiles every kernel that a model uses for a named GPU, on a machine that need not have one.

Run as a script, since Triton settles on compiling or interpreting when it is imported:
`python -m support.compile_kernels all|sample|v41 MODEL BACKEND ARCH WARP_SIZE`.
"""

import math
import mmap
import sys
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from finback.core.batch import BATCH_INVARIANT_TOKENS
from finback.core.placement import Capacity, StagePlacement
from finback.core.progress import no_progress
from finback.core.units import MIB
from finback.ops.operands import Routing
from finback.ops.triton.backend import TritonOps
from finback.ops.triton.launcher import Launcher, Target
from finback.ops.triton.matrices import MAX_SPLIT_K_TOKENS
from finback.stage.lane import Lane
from finback.stage.loading.weights import load_transformer
from finback.stage.runner.model_runner import ModelRunner
from finback.weights.checkpoint import open_checkpoint
from support.compile_offload import launch_offload_kernels
from support.kernel_facts import report
from support.twins import CHANGED_IN_V41, ONLY_IN_V41

CPU = torch.device("cpu")
FLASH_EXPERTS = 256


@dataclass
class AbsentDriver:
    """A stand-in for Triton's driver that names a target, so that compiling needs no GPU."""

    target: GPUTarget

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def pretend_to_have(backend, arch, warp_size):
    """Makes Triton compile for the GPU that three command-line arguments name, and returns it."""
    target = GPUTarget(backend, int(arch) if arch.isdigit() else arch, int(warp_size))
    triton.runtime.driver.set_active(AbsentDriver(target))
    return target


class SparingLauncher(Launcher):
    """A launcher whose large scratch takes no pages until it is used, which no kernel here does."""

    def empty(self, *shape, dtype=torch.float32):
        size = math.prod(shape) * dtype.itemsize
        if size < MIB:
            return super().empty(*shape, dtype=dtype)
        return torch.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), dtype=dtype).view(shape)


class NotingLauncher(SparingLauncher):
    """A launcher that neither compiles nor runs, and keeps each kernel's launches in order."""

    def __init__(self, target, device):
        super().__init__(target, device)
        self.compile_only, self.launches = True, defaultdict(list)

    def __call__(self, kernel, grid, *args, **options):
        self.launches[kernel].append((grid, args, options))


def count_operands(args):
    """Counts the tensors. Each optional one, such as an up matrix, brings in more of a kernel."""
    nested = sum(count_operands(arg) for arg in args if isinstance(arg, tuple))
    return nested + sum(isinstance(arg, torch.Tensor) for arg in args)


def compile_short_turn(ops, experts, config):
    """Runs more tokens than a small step has, but few for each expert, which takes Flash's 256."""
    tokens = BATCH_INVARIANT_TOKENS + 1
    chosen = torch.zeros(tokens, config.experts_used, dtype=torch.int32)
    cached = replace(experts, slots=torch.zeros(FLASH_EXPERTS + 1, dtype=torch.int32))
    ops.moe(torch.zeros(tokens, config.hidden_size).half(), cached, Routing(chosen, chosen.float()))


@contextmanager
def keeping_kernels(ops):
    """Yields a list that holds every kernel launched inside, compiled, once the block has ended."""
    compiled = []

    def compile_and_keep(*args, compile=triton.compiler.compile, **kwargs):
        compiled.append(kernel := compile(*args, **kwargs))
        return kernel

    with mock.patch("triton.compiler.compile", compile_and_keep), ops.compiling(no_progress):
        yield compiled


def rehearse(path, ops, chunk, *, short_turn=False):
    """Makes every launch of a model's load and of its steps, resident and offloaded."""
    checkpoint = open_checkpoint(path)
    config, capacity = checkpoint.config, Capacity(ctx=4096, chunk=chunk, slots=2, pages=32)
    placement = StagePlacement(
        device="cpu", layers=range(config.layers), embedding=True, head=True, backend="triton",
        bytes=0, budget=0,
    )  # fmt: skip
    model = load_transformer(checkpoint, placement, capacity, ops, no_progress)
    ModelRunner(model, config, capacity, Lane("cpu")).rehearse(ops.warm_up_sizes(chunk))
    for layer, _ in model.layers[-2:]:
        launch_offload_kernels(ops, layer.routed.experts, config)
    # The short turn takes long to compile, so a sample has it only where it brings its own kernel.
    if short_turn or ops.launch.target.hopper_kernels:
        compile_short_turn(ops, model.layers[-2][0].routed.experts, config)


def compile_kernels(path, target):
    config = open_checkpoint(path).config
    launch = SparingLauncher(Target.named(target.backend, target.arch), CPU)
    ops = TritonOps(config, CPU, launch=launch)
    with keeping_kernels(ops) as compiled:
        rehearse(path, ops, chunk=3000, short_turn=True)
    return compiled


def compile_some(path, target, choose):
    """Compiles those of each kernel's launches that `choose(its name, all of them)` returns."""
    config = open_checkpoint(path).config
    noting = NotingLauncher(Target.named(target.backend, target.arch), CPU)
    rehearse(path, TritonOps(config, CPU, launch=noting), chunk=MAX_SPLIT_K_TOKENS + 1)
    ops = TritonOps(config, CPU, noting.target)
    with keeping_kernels(ops) as compiled:
        for kernel, launches in noting.launches.items():
            for grid, args, options in choose(kernel.__name__, launches):
                ops.launch(kernel, grid, *args, **options)
    return compiled


def sample(name, launches):
    """Chooses the first and the last launch, among those with the most operands."""
    most = max(count_operands(args) for _, args, _ in launches)
    fullest = [launch for launch in launches if count_operands(launch[1]) == most]
    return fullest[0], fullest[-1]


def particular_to_v41(name, launches):
    return launches if name in ONLY_IN_V41 | CHANGED_IN_V41 else ()


EXTENTS = {
    "all": compile_kernels,
    "sample": partial(compile_some, choose=sample),
    "v41": partial(compile_some, choose=particular_to_v41),
}


if __name__ == "__main__":
    extent, path, *name = sys.argv[1:]
    report(EXTENTS[extent](path, pretend_to_have(*name)))
