"""What `finback check --run` found, its verdict, and the report for a bug."""

import platform
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from finback.core.placement import LOCAL, Placement, StagePlacement
from finback.core.units import format_bytes
from finback.core.version import installed_version
from finback.doctor.install import probe_drivers, probe_toolchain, probe_torch
from finback.ops.backend import BACKENDS
from finback.weights.checkpoint import Checkpoint

Status = Literal["ok", "FAULT", "skipped"]


@dataclass(frozen=True)
class CheckResult:
    """The result of one check of a running model."""

    name: str
    status: Status
    detail: str
    blames_engine: bool = False  # no file of weights could cause this fault

    def __str__(self) -> str:
        return f"{self.status:<9} {self.name}: {self.detail}"


def verdict(results: Sequence[CheckResult]) -> str:
    """Say whether the model can be trusted here, and if not, where to look."""
    faults = [each for each in results if each.status == "FAULT"]
    skipped = ", ".join(each.name for each in results if each.status == "skipped")
    if not faults:
        return f"PASSED, without these checks: {skipped}." if skipped else "PASSED."
    if any(fault.blames_engine for fault in faults):
        return "FAILED. finback computes this model wrongly here. Please report it."
    return (
        "FAILED. The file may be damaged or badly converted. If it has its publisher's checksum, "
        "please report it."
    )


def bug_report(checkpoint: Checkpoint, placement: Placement, results: Sequence[CheckResult]) -> str:
    """The model, the software, the placement and the results, with no path or host's name."""
    size = format_bytes(sum(tensor.nbytes for tensor in checkpoint.tensors.values()))
    experts = {t.format.name for t in checkpoint.tensors.values() if len(t.shape) == 3}
    drafter = f", drafter {checkpoint.drafter.design.kind}" if checkpoint.drafter else ""
    sizes = placement.capacity
    lines = [
        f"model     {checkpoint.name}: {size}, experts in {' and '.join(sorted(experts))}{drafter}",
        f"software  {_software()}",
        f"sizes     --ctx {sizes.ctx} --chunk {sizes.chunk} --max-streams {sizes.slots}",
        *(f"stage     {_stage(stage)}" for stage in placement.stages),
        *map(str, results),
        f"verdict   {verdict(results)}",
    ]
    return "\n".join(lines)


def _software() -> str:
    versions = {
        "finback": installed_version() or "from source",
        "torch": probe_torch().version,
        "Triton": probe_toolchain().triton_version,
        "NVIDIA driver": probe_drivers().nvidia_version,
        "Python": platform.python_version(),
        platform.system(): platform.machine(),
    }
    return ", ".join(f"{name} {version}" for name, version in versions.items() if version)


def _stage(stage: StagePlacement) -> str:
    layers = f"layers {stage.layers[0]}:{stage.layers[-1]}" if stage.layers else "the head"
    device = "+".join(stage.devices) + (f" ({stage.device_name})" if stage.device_name else "")
    owner = "" if stage.node == LOCAL else "a worker's "
    text = f"{layers} on {owner}{device}, {stage.backend} backend"
    if BACKENDS[stage.backend].gpu_kernels:
        text += f" with {stage.kernel_choice}, graphs {stage.graphs}"
    if stage.hybrid:
        text += f", {stage.cold_experts:,} cold experts of which {stage.disk_experts:,} on disk"
    return text
