"""What the process holds on a device."""

import gc
import resource
import sys

import torch

from finback.core.errors import DeviceMemoryError


def peak_bytes(device: torch.device) -> int:
    """The process's peak on a device. On the CPU it includes Python and all mapped pages."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def release_memory(device: torch.device) -> None:
    """Hand freed blocks back to the driver, which torch otherwise keeps for itself.

    That is on every device. A graph that uses cuBLAS survives it, provided that its CUDA stream
    had no workspace before the capture: the one that it then made lies in the graph's own pool.
    """
    if device.type == "cuda":
        torch._C._cuda_clearCublasWorkspaces()  # each would keep a whole block of scratch alive
        gc.collect()
        with torch.cuda.device(device):
            torch.cuda.empty_cache()


def reserve(device: torch.device, size: int) -> None:
    """Leave one free block with torch, which the current lane's steps are carved from.

    Steps of changing sizes would otherwise each ask the driver for blocks of their own, and the
    process would outgrow its plan.
    """
    torch._C._cuda_clearCublasWorkspaces()  # a rehearsal leaves one in the earlier reservation
    torch.empty(size, dtype=torch.uint8, device=device)


def out_of_memory(device: str) -> DeviceMemoryError:
    return DeviceMemoryError(
        f"{device} ran out of memory while loading. Another program may be using it; free it, or "
        "lower --ctx, --chunk or --max-streams."
    )


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether an error is a lack of memory. Outside torch's allocator only its message tells."""
    if isinstance(error, RuntimeError) and "out of memory" in str(error).lower():
        return True
    # A capture that is abandoned for want of memory raises an error of its own.
    return isinstance(error, RuntimeError) and is_out_of_memory(error.__context__)
