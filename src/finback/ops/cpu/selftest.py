"""Compiles and runs one real GEMV, for `finback doctor`."""

import torch

from finback.ops.cpu.launcher import Launcher
from finback.ops.cpu.matrices import Matrices
from finback.ops.operands import Matrix
from finback.ops.reference.blocks import Decoder
from finback.weights.formats import Q8_0

SIZE = 1024


def run_selftest() -> str:
    """Checks a GEMV against the reference, and returns the instruction set and thread count."""
    device, source = torch.device("cpu"), torch.Generator().manual_seed(0)
    shape = (SIZE * SIZE // Q8_0.block_values, Q8_0.block_bytes)
    blocks = torch.randint(256, shape, dtype=torch.uint8, device=device, generator=source)
    blocks.view(torch.float16)[:, 0] = 0.01
    matrix = Matrix(Q8_0, (1, SIZE, SIZE), blocks.view(1, -1))
    x = torch.randn(2, SIZE, device=device, generator=source)
    launcher = Launcher()
    found, expected = Matrices(launcher).linear(x, matrix), Decoder(device).multiply(x, matrix, 0)
    if not (found - expected).norm() < 0.02 * expected.norm():
        raise ArithmeticError("a GEMV came out wrong")
    return f"{launcher.compiler.target.summary}; threads: {launcher.threads()}"
