"""A rough decode speed for one stream, from the bytes that a token moves. Nothing is measured."""

from dataclasses import dataclass

from finback.core.placement import Placement, StagePlacement
from finback.planner.hardware import Gpu, Hardware
from finback.planner.pinning import routed_bytes
from finback.weights.checkpoint import Checkpoint

GB = 1e9
CARD_BANDWIDTH = 900 * GB  # where the driver does not tell: about an RTX 3090
INTEGRATED_BANDWIDTH = 256 * GB  # Strix Halo
BANDWIDTH_REACHED = 0.8
LAYER_SECONDS = 50e-6  # launches, and kernels too small to fill the device
PINNED_BANDWIDTH = 25 * GB  # PCIe 4.0 x16
UNPINNED_BANDWIDTH = 8 * GB  # through the ring, from the page cache


@dataclass(frozen=True)
class Estimate:
    rate: float  # tokens a second
    assumptions: tuple[str, ...]


def estimate_decode(
    checkpoint: Checkpoint, hardware: Hardware, placement: Placement
) -> Estimate | None:
    """None if a stage is bound by arithmetic and not by memory, as the reference backend is."""
    gpus, stages = {gpu.device: gpu for gpu in hardware.gpus}, placement.stages
    if any(stage.backend != "triton" or stage.device not in gpus for stage in stages):
        return None
    speeds = dict.fromkeys(f"{_bandwidth(gpus[stage.device]) / GB:,.0f}" for stage in stages)
    assumptions = [f"GPU memory at {' and '.join(speeds)} GB/s"]
    if any(stage.hybrid for stage in stages):
        assumptions += ["PCIe 4.0 x16", "every expert used equally often"]
    seconds = sum(_seconds(checkpoint, stage, gpus[stage.device]) for stage in stages)
    return Estimate(1 / seconds, tuple(assumptions))


def _bandwidth(gpu: Gpu) -> float:
    return gpu.bandwidth or (INTEGRATED_BANDWIDTH if gpu.integrated else CARD_BANDWIDTH)


def _seconds(checkpoint: Checkpoint, stage: StagePlacement, gpu: Gpu) -> float:
    config = checkpoint.config
    used = config.experts_used / config.experts
    routed = routed_bytes(checkpoint, stage.layers)
    tensors = checkpoint.require(stage.layers, embedding=False, head=stage.head)
    dense = sum(tensor.nbytes for tensor in tensors) - routed
    reading = (dense + used * routed) / (BANDWIDTH_REACHED * _bandwidth(gpu))

    missed = stage.cold_experts / (stage.hot_experts + stage.cold_experts)  # if routing is even
    pinned, unpinned = stage.pinned_bytes, routed - stage.pinned_bytes
    fetching = used * missed * (pinned / PINNED_BANDWIDTH + unpinned / UNPINNED_BANDWIDTH)
    return reading + fetching + LAYER_SECONDS * len(stage.layers)
