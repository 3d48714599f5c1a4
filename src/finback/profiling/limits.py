"""Measures the two rates that bound every op on a device."""

from functools import partial

import torch

from finback.hardware.bandwidth import DEVICE_BYTES, memory_bandwidth, min_seconds
from finback.profiling.report import Limits

GPU_MATRIX, CPU_MATRIX = 8192, 1024  # sides


def measure_limits(name: str) -> Limits:
    """Takes up to 1 GiB of the device, so it is for after the model has been closed."""
    device = torch.device(name)
    on_gpu = device.type == "cuda"
    side, dtype = (GPU_MATRIX, torch.float16) if on_gpu else (CPU_MATRIX, torch.float32)
    bandwidth = max(memory_bandwidth(device), _read_bandwidth(device))
    # Not zeros, which take less power and so allow a faster clock.
    left, right, out = torch.randn(3, side, side, dtype=dtype, device=device)
    seconds = min_seconds(partial(torch.mm, left, right.T, out=out), device)
    return Limits(bandwidth, 2 * side**3 / seconds)


def _read_bandwidth(device: torch.device) -> float:
    """Memory is often faster when nothing is written, and a decode does little but read."""
    values = torch.ones(2 * DEVICE_BYTES // 4, dtype=torch.float32, device=device)
    return values.nbytes / min_seconds(values.sum, device)
