"""The devices and their free memory, probed or assumed. Only probing a GPU imports torch."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from finback.core.errors import OptionError
from finback.core.placement import LOCAL
from finback.core.units import GIB
from finback.core.user_input import size_in_bytes, torch_spelling
from finback.hardware import host

ASSUMED_HOST_BYTES = 128 * GIB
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
    """One node's GPUs and free host RAM, which is all that the planner knows of a machine."""

    gpus: tuple[Gpu, ...] = ()
    host_free: int
    model_in_ram: int = 0  # bytes of the model's files that take RAM beside `host_free`


def probe(devices: Collection[str] = (), model: Collection[Path] = ()) -> Hardware:
    """Find this machine's GPUs and free memory. `model` lists the model's files.

    Asking a GPU for its free memory opens a context there, which takes some of it. So if `devices`
    names any GPUs, the others are listed with none free.
    """
    return Hardware(
        gpus=() if set(devices) == {"cpu"} else _probe_gpus(devices),
        host_free=host.available_bytes(),
        model_in_ram=sum(map(host.bytes_held_in_ram, model)),
    )


def assume(entries: Sequence[str]) -> Hardware:
    """Describe a machine from entries such as "cuda:0=24", "hip:0=120:unified" and "cpu=128"."""
    sizes: dict[str, tuple[int, bool]] = {}
    for entry in entries:
        if not (match := re.fullmatch(r"([^=]+)=([^:]+)(:unified)?", entry.strip())):
            raise OptionError(
                f"--assume takes NAME=GIB, such as cuda:0=24, hip:0=120:unified or cpu=64, "
                f"not {entry!r}."
            )
        if (device := torch_spelling(match[1])) in sizes:
            raise OptionError(f"--assume describes {device} twice. One process has one {device}.")
        sizes[device] = size_in_bytes("--assume", match[2]), bool(match[3])
    host_free, _ = sizes.pop("cpu", (ASSUMED_HOST_BYTES, False))
    gpus = tuple(
        Gpu(device=name, name="assumed", architecture="", free=size, total=size, integrated=unified)
        for name, (size, unified) in sizes.items()
    )
    return Hardware(gpus=gpus, host_free=host_free)


def assume_nodes(entries: Sequence[str]) -> dict[str, Hardware]:
    """Describe the coordinator, then each worker that an entry such as "halo/hip:0=120" names."""
    nodes: dict[str, list[str]] = {LOCAL: []}
    for entry in entries:
        node, _, device = entry.rpartition("/")
        nodes.setdefault(node.strip() or LOCAL, []).append(device)
    return {node: assume(devices) for node, devices in nodes.items()}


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
    return Gpu(
        device=f"cuda:{index}",
        name=properties.name,
        architecture=architecture,
        free=_free_bytes(index) if wanted else 0,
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
