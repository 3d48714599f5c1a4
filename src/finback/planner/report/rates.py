"""The rates of a stage's hardware: measured where they can be, else published, else typical."""

from dataclasses import dataclass

from finback.core.placement import StagePlacement
from finback.core.units import GB
from finback.hardware.cards import CARDS, find_card
from finback.hardware.devices import Hardware
from finback.ops.backend import BACKENDS
from finback.planner.report import calibration

TYPICAL_CARD = CARDS["rtx3090"]
TYPICAL_INTEGRATED = CARDS["strixhalo"]
TYPICAL_DISK = 3.5 * GB  # an NVMe SSD on PCIe 3.0


@dataclass(frozen=True, kw_only=True)
class Rates:
    """What a stage's GPU and host can do in a second. Its rates but `flops` are in bytes."""

    memory: float
    flops: float
    bus: float
    disk: float
    cpu: float  # of cold experts multiplied
    kernels: calibration.KernelEfficiency


def stage_rates(hardware: Hardware, stage: StagePlacement) -> Rates | None:
    """Return the rates for a stage, or None if it runs no GPU kernels."""
    gpu = hardware.gpu(stage.device)
    if gpu is None or not BACKENDS[stage.backend].gpu_kernels:
        return None
    known = find_card(gpu.name)
    card = known or (TYPICAL_INTEGRATED if gpu.integrated else TYPICAL_CARD)
    memory = gpu.bandwidth or card.bandwidth
    within_ram = calibration.BANDWIDTH_REACHED * memory / 2  # a copy both reads and writes
    whole = calibration.HOPPER if card.architecture == "sm_90" else calibration.PORTABLE
    return Rates(
        memory=memory,
        flops=card.flops if known else card.flops * memory / card.bandwidth,
        bus=gpu.host_bandwidth or card.bus or within_ram,
        disk=hardware.disk_bandwidth or TYPICAL_DISK,
        cpu=min(max(hardware.cores, 1), calibration.MAX_CORES) * calibration.CORE_BANDWIDTH,
        kernels=calibration.SHARDED if stage.followers else whole,
    )
