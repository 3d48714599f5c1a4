"""What the process holds on a device."""

import gc
import resource
import sys

import torch


def peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def release_memory(device: torch.device) -> None:
    """Hand freed blocks back to the driver, which torch otherwise keeps for itself."""
    if device.type == "cuda":
        gc.collect()
        with torch.cuda.device(device):
            torch.cuda.empty_cache()


def reserve(device: torch.device, size: int) -> None:
    """Leave one free block with torch, for the current stream's steps to be carved from.

    Steps of changing sizes would otherwise each ask the driver for blocks of their own, and the
    process would outgrow its plan.
    """
    torch.empty(size, dtype=torch.uint8, device=device)


def is_out_of_memory(error: BaseException) -> bool:
    """Outside torch's allocator, as when a graph or a kernel loads, only the message tells."""
    return isinstance(error, RuntimeError) and "out of memory" in str(error).lower()
