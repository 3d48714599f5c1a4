"""Compiles each format's packer, GEMV and GEMM for a named GPU, as `compile_kernels`.

`python -m support.compile_formats BACKEND ARCH WARP_SIZE FORMAT...`
"""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from finback.ops.operands import Matrix
from finback.ops.triton.backend import TritonOps
from finback.ops.triton.launcher import Target
from finback.weights import formats
from support.compile_kernels import AbsentDriver, keeping_kernels, report
from support.twins import FLASH

SHAPE = (1, 128, 512)


def compile_formats(names, target):
    triton.runtime.driver.set_active(AbsentDriver(target))
    ops = TritonOps(FLASH, torch.device("cpu"), Target.named(target.backend, target.arch))
    with keeping_kernels(ops) as compiled:
        for format in (getattr(formats, name) for name in names):
            data = torch.zeros(1, format.nbytes(SHAPE), dtype=torch.uint8)
            matrix = ops.pack(Matrix(format, SHAPE, data))
            for num_tokens in (1, 100):
                ops.linear(torch.zeros(num_tokens, SHAPE[2], dtype=torch.float16), matrix)
    return compiled


if __name__ == "__main__":
    backend, arch, warp_size, *names = sys.argv[1:]
    target = GPUTarget(backend, int(arch) if arch.isdigit() else arch, int(warp_size))
    report(compile_formats(names, target))
