"""The smallest proof that kernels compile, launch and compute on a GPU."""

import torch

from finback.core.errors import DeviceError
from finback.ops.operands import Matrix
from finback.ops.triton.launcher import Launcher, Target
from finback.ops.triton.matrices import Matrices
from finback.weights.formats import F16


def run_selftest(device: str) -> None:
    """Runs one GEMV on small integers, which is exact, and raises `DeviceError` if it is wrong."""
    place = torch.device(device)
    weights = (torch.arange(32 * 256, device="cpu") % 7 - 3).view(32, 256)
    x = (torch.arange(2 * 256, device="cpu") % 5 - 2).view(2, 256)
    with torch.cuda.device(place if place.type == "cuda" else -1):
        matrices = Matrices(Launcher(Target.of(place), place))
        data = weights.half().to(place).view(torch.uint8).view(1, -1)
        matrix = matrices.pack(Matrix(F16, (1, 32, 256), data))
        found = matrices.linear(x.half().to(place), matrix, torch.float32).cpu()
    if not torch.equal(found, (x @ weights.T).float()):
        raise DeviceError(f"A test kernel ran on {device} and gave wrong numbers.")
