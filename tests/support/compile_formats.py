"""Compiles each format's packer and products for a named GPU, as `compile_kernels`.

`python -m support.compile_formats BACKEND ARCH WARP_SIZE FORMAT...`
"""

import sys

import torch

from finback.ops.operands import Experts, Matrix, Routing
from finback.ops.triton.backend import TritonOps
from finback.ops.triton.launcher import Target
from finback.weights import formats
from support.compile_kernels import keeping_kernels, pretend_to_have
from support.kernel_facts import report
from support.twins import FLASH, INTEGER_FORMATS

SHAPE = (1, 512, 512)


def compile_formats(names, target):
    ops = TritonOps(FLASH, torch.device("cpu"), Target.named(target.backend, target.arch))
    with keeping_kernels(ops) as compiled:
        for format in (getattr(formats, name) for name in names):
            data = torch.zeros(1, format.nbytes(SHAPE), dtype=torch.uint8)
            matrix = ops.pack(Matrix(format, SHAPE, data))
            ragged = Matrix(format, (1, 504, SHAPE[2]), matrix.data)  # which cuBLAS is not given
            for num_tokens in (1, 100, 300):
                ops.linear(torch.zeros(num_tokens, SHAPE[2], dtype=torch.float16), ragged)
            if format in INTEGER_FORMATS:
                x, chosen = torch.zeros(2, SHAPE[2]).half(), torch.zeros(2, 1, dtype=torch.int32)
                ops.moe(x, Experts(matrix, matrix, matrix, 10.0), Routing(chosen, chosen.float()))
    return compiled


if __name__ == "__main__":
    report(compile_formats(sys.argv[4:], pretend_to_have(*sys.argv[1:4])))
