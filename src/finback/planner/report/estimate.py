"""Estimates one sequence's decode speed from the bytes that a token moves."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from finback.core.config import Config
from finback.core.placement import Placement, StagePlacement
from finback.hardware.devices import Gpu, Hardware
from finback.ops.backend import BACKENDS
from finback.planner.memory.pinning import routed_bytes
from finback.weights.checkpoint import Checkpoint

GB = 1e9
CARD_BANDWIDTH = 900 * GB  # where the driver does not tell: about an RTX 3090
INTEGRATED_BANDWIDTH = 256 * GB  # Strix Halo
BANDWIDTH_REACHED = 0.8  # the fraction of a GPU's bandwidth that decoding uses
LAYER_SECONDS = 50e-6  # launches, and kernels too small to fill the device
PINNED_BANDWIDTH = 25 * GB  # PCIe 4.0 x16
UNPINNED_BANDWIDTH = 8 * GB  # through the ring, from the page cache
CPU_EXPERT_BANDWIDTH = 20 * GB  # of cold experts multiplied by a desktop's cores
HANDOVER_SECONDS = 300e-6  # of a layer whose CUDA graph is cut for the CPU


@dataclass(frozen=True)
class Estimate:
    """A placement's estimated decode speed, with the assumptions behind it."""

    rate: float  # tokens a second
    assumptions: tuple[str, ...]
    assisted_rate: float | None = None  # with `--cold-experts cpu`, if that would be faster


def estimate_decode(
    checkpoint: Checkpoint, nodes: Mapping[str, Hardware], placement: Placement
) -> Estimate | None:
    """Estimate the decode speed, or return None unless every stage runs GPU kernels.

    The estimate counts only memory traffic, and other backends may be bound by arithmetic.
    """
    stages = placement.stages
    gpus = [gpu for stage in stages if (gpu := _kernel_gpu(nodes[stage.node], stage))]
    if len(gpus) < len(stages):
        return None
    speeds = dict.fromkeys(f"{_bandwidth(gpu) / GB:,.0f}" for gpu in gpus)
    assumptions = [f"GPU memory at {' and '.join(speeds)} GB/s"]
    if hybrids := [gpu for gpu, stage in zip(gpus, stages, strict=True) if stage.hybrid]:
        measured = all(gpu.host_bandwidth for gpu in hybrids)
        assumptions += ["PCIe as measured" if measured else "PCIe 4.0 x16"]
        assumptions += ["every expert used equally often"]
    if any(stage.cpu_assists for stage in stages):
        assumptions.append(f"experts on the CPU at {CPU_EXPERT_BANDWIDTH / GB:.0f} GB/s")
    if len(nodes) > 1:
        assumptions.append("no time on the network")
    seconds = sum(token_seconds(checkpoint, nodes[stage.node], stage) for stage in stages)
    assisted = sum(
        token_seconds(checkpoint, nodes[stage.node], replace(stage, cpu_assists=stage.hybrid))
        for stage in stages
    )
    return Estimate(1 / seconds, tuple(assumptions), 1 / assisted if assisted < seconds else None)


def _kernel_gpu(hardware: Hardware, stage: StagePlacement) -> Gpu | None:
    """Return the stage's GPU, or None if the stage runs no GPU kernels."""
    gpus = (gpu for gpu in hardware.gpus if gpu.device == stage.device)
    return next(gpus, None) if BACKENDS[stage.backend].gpu_kernels else None


def _bandwidth(gpu: Gpu) -> float:
    return gpu.bandwidth or (INTEGRATED_BANDWIDTH if gpu.integrated else CARD_BANDWIDTH)


def _used_fraction(config: Config, layers: range) -> float:
    """Return the fraction of these layers' routed experts that one token uses."""
    return config.experts_used * len(layers) / (sum(config.expert_counts(layers)) or 1)


def token_seconds(checkpoint: Checkpoint, hardware: Hardware, stage: StagePlacement) -> float:
    """Estimate the time that one decoded token spends in a stage.

    Every layer counts as an average one, so that like devices cost the same on any cut.
    """
    config = checkpoint.config
    every = range(config.layers)
    unused_bytes = (1 - _used_fraction(config, every)) * routed_bytes(checkpoint, every)
    layer = (checkpoint.layer_bytes - unused_bytes) / config.layers
    head = sum(t.nbytes for t in checkpoint.require(range(0), embedding=False, head=stage.head))
    read = len(stage.layers) * layer + head
    if (gpu := _kernel_gpu(hardware, stage)) is None:
        return read / BACKENDS[stage.backend].host_bandwidth
    reading = read / (BANDWIDTH_REACHED * _bandwidth(gpu))

    routed, used = routed_bytes(checkpoint, stage.layers), _used_fraction(config, stage.layers)
    # The miss rate assumes that every expert is used equally often.
    missed = stage.cold_experts / (stage.hot_experts + stage.cold_experts or 1)
    pinned, unpinned = stage.pinned_bytes, routed - stage.pinned_bytes
    link = gpu.host_bandwidth or PINNED_BANDWIDTH
    if stage.cpu_assists:
        crossing = pinned / (link + CPU_EXPERT_BANDWIDTH) + unpinned / CPU_EXPERT_BANDWIDTH
    else:
        crossing = pinned / link + unpinned / min(link, UNPINNED_BANDWIDTH)
    overhead = LAYER_SECONDS + (HANDOVER_SECONDS if stage.cpu_assists else 0)
    return reading + used * missed * crossing + overhead * len(stage.layers)
