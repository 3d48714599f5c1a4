"""The devices that torch can reach and their free memory. Only probing imports torch."""

import os
import re
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Gpu:
    device: str  # "cuda:N" for either vendor
    name: str
    architecture: str  # "sm_86", "gfx1151"
    free: int
    total: int
    integrated: bool = False

    @property
    def label(self) -> str:
        return f"{self.device} ({self.name})"


@dataclass(frozen=True, kw_only=True)
class Hardware:
    gpus: tuple[Gpu, ...] = ()
    host_free: int


def probe(*, gpus: bool = True) -> Hardware:
    """Asking a GPU for its free memory opens a context on it, which `gpus=False` avoids."""
    return Hardware(gpus=_probe_gpus() if gpus else (), host_free=_host_free())


def _probe_gpus() -> tuple[Gpu, ...]:
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return tuple(_probe_gpu(index) for index in range(count))


def _probe_gpu(index: int) -> Gpu:
    import torch

    properties = torch.cuda.get_device_properties(index)
    if torch.version.hip:
        architecture = properties.gcnArchName.partition(":")[0]  # features follow the colon
    else:
        architecture = f"sm_{properties.major}{properties.minor}"
    try:
        free, _ = torch.cuda.mem_get_info(index)
    except RuntimeError:  # too full for a context, or another process has it to itself
        free = 0
    cached = torch.cuda.memory_reserved(index) - torch.cuda.memory_allocated(index)
    return Gpu(
        device=f"cuda:{index}",
        name=properties.name,
        architecture=architecture,
        free=free + cached,
        total=properties.total_memory,
        integrated=bool(properties.is_integrated),
    )


def _host_free() -> int:
    """What Linux could hand out without swapping. Elsewhere, all of the memory."""
    meminfo = Path("/proc/meminfo")
    if meminfo.exists() and (match := re.search(r"MemAvailable: *(\d+) kB", meminfo.read_text())):
        return int(match[1]) * 1024
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
