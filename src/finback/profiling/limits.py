"""Measures the two rates that bound every op on a device."""

from functools import partial

import torch

from finback.hardware.bandwidth import DEVICE_BYTES, memory_bandwidth, min_seconds
from finback.profiling.report import Limits

GPU_MATRIX, CPU_MATRIX = 8192, 1024  # the sides of the square matrices that are multiplied


def measure_limits(name: str) -> Limits:
    """Measure a device's bandwidth and GEMM rate. It takes up to 1 GiB: close the model first."""
    device = torch.device(name)
    on_gpu = device.type == "cuda"
    side, dtype = (GPU_MATRIX, torch.float16) if on_gpu else (CPU_MATRIX, torch.float32)
    bandwidth = max(memory_bandwidth(device), _read_bandwidth(device))
    # Zeros would take less power, and so allow a faster clock than real weights do.
    left, right, out = torch.randn(3, side, side, dtype=dtype, device=device)
    seconds = min_seconds(partial(torch.mm, left, right.T, out=out), device)
    return Limits(bandwidth, 2 * side**3 / seconds)


def _read_bandwidth(device: torch.device) -> float:
    """The rate of reading alone, which is often above a copy's and is what bounds a decode."""
    values = torch.ones(2 * DEVICE_BYTES // 4, dtype=torch.float32, device=device)
    return values.nbytes / min_seconds(values.sum, device)
