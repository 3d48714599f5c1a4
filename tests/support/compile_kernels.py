"""Compiles every kernel that a model uses for a named GPU, on a machine that need not have one.

Run as a script, since Triton settles on compiling or interpreting when it is imported:
`python -m support.compile_kernels MODEL BACKEND ARCH WARP_SIZE`.
"""

import re
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from finback.core.placement import Capacity, StagePlacement
from finback.core.progress import no_progress
from finback.ops.operands import Held, Routing, Step
from finback.ops.triton import handover, host_rows, residency
from finback.ops.triton.backend import TritonOps
from finback.ops.triton.launcher import Target
from finback.stage.lane import Lane
from finback.stage.loading.weights import load_model
from finback.stage.runner.model_runner import ModelRunner
from finback.weights.checkpoint import open_checkpoint
from support import sass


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


def compile_cache_kernels(ops, experts, config):
    def zeros(*shape, dtype=torch.int32):
        return torch.zeros(shape, dtype=dtype)

    count, words = config.experts, zeros(config.experts)
    totals = zeros(count, dtype=torch.int64)
    floats, launch = words.float(), ops.launch
    state = residency.Residency(
        words, floats, totals, totals, words[None], words, words, floats, words
    )
    step, chosen = Step(zeros(1), zeros(1, 4), zeros(1, 1), 1), zeros(1, config.experts_used)
    residency.plan_prefetch(launch, state, chosen, step, 0, 0.5)
    residency.plan_moves(launch, state, chosen, step, residency.Staging(0, 0, 1), 1, adapts=True)
    matrices = (experts.gate, experts.up, experts.down)
    records = torch.cat([matrix.data for matrix in matrices], dim=1)
    formats = [matrix.format for matrix in matrices]
    pool = residency.pool_over(records, formats, config.expert_size, config.hidden_size)
    residency.fetch(launch, [records] * 3, words, pool, words, range(1))
    host_rows.gather_rows(launch, records, words)
    residency.promote(launch, pool, words)
    x, routing = zeros(1, config.hidden_size).half(), Routing(chosen, chosen.float())
    host = handover.Handover.empty(config, 1, pinned=False)
    kept = handover.hand_over(launch, host, x, routing, state, step, handover.BusPart(0.0, 0.5))
    outputs = ops.moe(x, pool, routing)
    handover.take_back(launch, host, kept, outputs)
    ops.sum_parts(outputs, Held(chosen, range(1)))
    residency.keep_piece(launch, words, chosen, outputs, outputs)


@contextmanager
def keeping_kernels(ops):
    """Yields a list that holds every kernel launched inside, compiled, once the block has ended."""
    compiled = []

    def compile_and_keep(*args, compile=triton.compiler.compile, **kwargs):
        compiled.append(kernel := compile(*args, **kwargs))
        return kernel

    with mock.patch("triton.compiler.compile", compile_and_keep), ops.compiling(no_progress):
        yield compiled


def compile_kernels(path, target, chunk=3000):
    triton.runtime.driver.set_active(AbsentDriver(target))
    checkpoint, device = open_checkpoint(path), torch.device("cpu")
    config, capacity = checkpoint.config, Capacity(ctx=4096, chunk=chunk, slots=2, pages=32)
    placement = StagePlacement(
        device="cpu", layers=range(config.layers), embedding=True, head=True, backend="triton",
        bytes=0, budget=0,
    )  # fmt: skip
    ops = TritonOps(config, device, Target.named(target.backend, target.arch))
    with keeping_kernels(ops) as compiled:
        model = load_model(checkpoint, placement, capacity, ops, no_progress)
        runner = ModelRunner(model, config, capacity, Lane("cpu"))
        runner.rehearse(ops.warm_up_sizes(chunk))
        for layer, _ in model.layers[-2:]:
            compile_cache_kernels(ops, layer.routed.experts, config)
    return compiled


def has_overdeep_operand(kernel):
    """Whether 4 * kWidth exceeds a `tl.dot`'s K, which Triton 3.6 miscomputes on NVIDIA."""
    operands = r"x(\d+)xf16, #ttg.dot_op<\{opIdx = 0, parent = #mma\d*, kWidth = (\d+)"
    found = re.findall(operands, kernel.asm["ttgir"]) if "ptx" in kernel.asm else []
    return any(4 * int(k_width) > int(inner) for inner, k_width in found)


def table_bytes(kernel):
    """Returns the shared memory that our inline assembly declares, which Triton does not count."""
    tables = re.findall(r"\.b32 table\[(\d+)\]", kernel.asm.get("ptx", ""))
    return 4 * sum(map(int, tables))


def report(kernels):
    for kernel in kernels:
        shared = kernel.metadata.shared, table_bytes(kernel)
        columns = getattr(kernel.metadata, "tmem_size", None) or 0
        racy = "wgmma" in kernel.asm.get("ptx", "") and sass.overwrites_operand(kernel)
        print(kernel.name, *shared, columns, int(has_overdeep_operand(kernel)), int(racy))


if __name__ == "__main__":
    path, backend, arch, warp_size = sys.argv[1:]
    target = GPUTarget(backend, int(arch) if arch.isdigit() else arch, int(warp_size))
    report(compile_kernels(path, target))
