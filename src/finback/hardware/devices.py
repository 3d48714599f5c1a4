"""The devices and their free memory, and how they are probed. Only probing a GPU imports torch."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from finback.hardware import host

ASSUMED_CORES = 8
_PCI_ADDRESS = ("domain", "bus", "device")


@dataclass(frozen=True, kw_only=True)
class Gpu:
    """One GPU, as probed or assumed. Its sizes are in bytes."""

    device: str  # "cuda:N" for either vendor
    name: str
    architecture: str  # "sm_86", "gfx1151"
    free: int
    total: int
    integrated: bool = False
    carve_out: int = 0  # memory that the BIOS took from the host for an integrated GPU
    bandwidth: float | None = None  # bytes a second, if measured or the driver tells
    host_bandwidth: float | None = None  # of copies from pinned memory, if measured

    @property
    def label(self) -> str:
        return f"{self.device} ({self.name})"

    @property
    def unified(self) -> bool:
        """Whether the GPU's allocations come out of the host's RAM."""
        return self.integrated and self.total > self.carve_out


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """One node's GPUs, free host RAM and rates: all that the planner knows of a machine."""

    gpus: tuple[Gpu, ...] = ()
    host_free: int
    model_in_ram: int = 0  # bytes of the model's files that take RAM beside `host_free`
    cores: int = ASSUMED_CORES
    disk_bandwidth: float | None = None  # bytes a second from the model's disk, if known

    def gpu(self, device: str) -> Gpu | None:
        return next((gpu for gpu in self.gpus if gpu.device == device), None)


def probe(devices: Collection[str] = (), model: Collection[Path] = ()) -> Hardware:
    """Find this machine's GPUs and free memory. `model` lists the model's files.

    Asking a GPU for its free memory opens a context there, which takes some of it. So if `devices`
    names any GPUs, the others are listed with none free.
    """
    return Hardware(
        gpus=() if set(devices) == {"cpu"} else _probe_gpus(devices),
        host_free=host.available_bytes(),
        model_in_ram=sum(map(host.bytes_held_in_ram, model)),
        cores=host.cores(),
    )


def _probe_gpus(devices: Collection[str]) -> tuple[Gpu, ...]:
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return tuple(_probe_gpu(i, not devices or f"cuda:{i}" in devices) for i in range(count))


def _probe_gpu(index: int, wanted: bool) -> Gpu:
    import torch

    properties = torch.cuda.get_device_properties(index)
    integrated = bool(properties.is_integrated)
    carve_out, bandwidth = 0, None
    if torch.version.hip:
        architecture = properties.gcnArchName.partition(":")[0]  # features follow the colon
        if integrated:
            address = (getattr(properties, f"pci_{part}_id", 0) for part in _PCI_ADDRESS)
            carve_out = _carve_out(*address)
    else:
        architecture = f"sm_{properties.major}{properties.minor}"
        kilohertz = getattr(properties, "memory_clock_rate", 0)
        if kilohertz and not integrated:
            bandwidth = 2 * 1000 * kilohertz * properties.memory_bus_width / 8
    free = _free_bytes(index) if wanted else 0
    if free and integrated and not torch.version.hip:
        # The driver counts the page cache as used, though the kernel gives it up on demand.
        free = min(properties.total_memory, host.available_bytes())
    return Gpu(
        device=f"cuda:{index}",
        name=properties.name,
        architecture=architecture,
        free=free,
        total=properties.total_memory,
        integrated=integrated,
        carve_out=carve_out,
        bandwidth=bandwidth,
    )


def _free_bytes(index: int) -> int:
    import torch

    try:
        free, _ = torch.cuda.mem_get_info(index)
    except RuntimeError:  # too full for a context, or another process has it to itself
        return 0
    return free  # without what torch has cached, which may be another model's scratch


def _carve_out(domain: int, bus: int, number: int) -> int:
    """Return the RAM that the BIOS gave the integrated AMD GPU at this PCI address, or 0."""
    device = Path(f"/sys/bus/pci/devices/{domain:04x}:{bus:02x}:{number:02x}.0")
    try:
        return int((device / "mem_info_vram_total").read_text())
    except (OSError, ValueError):
        return 0
