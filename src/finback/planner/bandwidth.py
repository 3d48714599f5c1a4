"""Times copies on each GPU, so that nodes of different vendors can be compared."""

import math
import time
from dataclasses import replace

import torch
from torch import Tensor

from finback.core.units import GIB, MIB
from finback.planner.hardware import Gpu, Hardware

DEVICE_BYTES = 512 * MIB  # well beyond any GPU's cache
HOST_BYTES = 32 * MIB
ROUNDS = 5


def with_bandwidths(hardware: Hardware) -> Hardware:
    gpus = tuple(_measured(gpu) if gpu.free > 2 * GIB else gpu for gpu in hardware.gpus)
    return replace(hardware, gpus=gpus)


def _measured(gpu: Gpu) -> Gpu:
    try:
        with torch.cuda.device(gpu.device):
            source, target = torch.empty(2, DEVICE_BYTES, dtype=torch.uint8, device=gpu.device)
            host = torch.empty(HOST_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
            within = 2 * DEVICE_BYTES / _copy_seconds(source, target)  # read, and written
            across = HOST_BYTES / _copy_seconds(host, target[:HOST_BYTES])
            del source, target
            torch.cuda.empty_cache()
    except RuntimeError:  # whatever is wrong with the GPU is named when it is planned or loaded
        return gpu
    return replace(gpu, bandwidth=within, host_bandwidth=across)


def _copy_seconds(source: Tensor, target: Tensor) -> float:
    best = math.inf
    for _ in range(ROUNDS):
        begun = time.perf_counter()
        target.copy_(source, non_blocking=True)
        torch.cuda.synchronize()
        best = min(best, time.perf_counter() - begun)
    return best
