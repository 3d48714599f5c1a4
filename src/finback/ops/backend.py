"""The backends: what each one can do, what memory it needs, and how to open it.

The planner reads these descriptions before anything loads, so torch and the kernels are imported
only by `open`. Code outside `ops` asks a backend what it can do, and never compares its name.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING

from finback.core.config import V41, Config
from finback.core.placement import BackendName, Capacity, KernelChoice
from finback.ops.cpu import footprint as cpu_footprint
from finback.ops.reference import footprint as reference_footprint
from finback.ops.triton import footprint as triton_footprint

if TYPE_CHECKING:
    import torch

    from finback.ops.interface import BackendOps

CPU_BANDWIDTH = 15e9  # bytes of weights a second, multiplied by about four cores
REFERENCE_BANDWIDTH = 0.1e9  # bytes of weights a second, dequantised by plain torch


@dataclass(frozen=True, kw_only=True)
class Backend:
    """A description of one implementation of `Ops`: its abilities, its memory and its loader."""

    name: BackendName
    runs_on_gpu: bool
    # Its kernels are compiled for the GPU at load, so the card and the toolchain must allow that.
    gpu_kernels: bool = False
    captures_graphs: bool = False  # whether decodes and short prompts replay CUDA graphs
    can_offload: bool = False  # whether routed experts may stay in host memory
    can_skip_roundings: bool = False
    batch_invariant: bool = True  # in steps of up to `BATCH_INVARIANT_TOKENS`
    input_bytes: int = 4  # of one value of a GEMM's input
    host_bandwidth: float  # bytes of weights a second, when it runs without GPU kernels

    # The largest step's memory, given the bytes of the forward pass's own activations.
    scratch_bytes: Callable[[Config, Capacity, int], int]
    # The ops for a model on a device. The flag says whether to apply the roundings.
    # For V4.1 they are `V41Ops`.
    open: Callable[[Config, torch.device, bool, KernelChoice], BackendOps]


def _open_reference(
    config: Config, device: torch.device, roundings: bool, choice: KernelChoice
) -> BackendOps:
    from finback.ops.reference.backend import ReferenceOps

    return ReferenceOps(config, device, roundings=roundings)


def _open_triton(
    config: Config, device: torch.device, roundings: bool, choice: KernelChoice
) -> BackendOps:
    from finback.ops.triton.kernel_sets import open_ops  # a CPU install has no Triton

    return open_ops(config, device, choice)


def _open_cpu(
    config: Config, device: torch.device, roundings: bool, choice: KernelChoice
) -> BackendOps:
    from finback.ops.cpu.backend import CpuOps  # loads LLVM, which a GPU's stage can do without
    from finback.ops.cpu.v41 import CpuV41Ops

    return CpuV41Ops(config) if config.architecture == V41 else CpuOps(config)


REFERENCE = Backend(
    name="reference",
    runs_on_gpu=True,
    can_skip_roundings=True,
    batch_invariant=False,
    host_bandwidth=REFERENCE_BANDWIDTH,
    scratch_bytes=reference_footprint.scratch_bytes,
    open=_open_reference,
)
TRITON = Backend(
    name="triton",
    runs_on_gpu=True,
    gpu_kernels=True,
    captures_graphs=True,
    can_offload=True,
    input_bytes=2,
    host_bandwidth=REFERENCE_BANDWIDTH,
    scratch_bytes=triton_footprint.scratch_bytes,
    open=_open_triton,
)
CPU = Backend(
    name="cpu",
    runs_on_gpu=False,
    host_bandwidth=CPU_BANDWIDTH,
    scratch_bytes=cpu_footprint.scratch_bytes,
    open=_open_cpu,
)

BACKENDS: Mapping[BackendName, Backend] = MappingProxyType(
    {backend.name: backend for backend in (REFERENCE, TRITON, CPU)}
)


def default_backend(*, on_gpu: bool, roundings: bool) -> Backend:
    """The backend that a device gets unless the user names one."""
    if on_gpu:
        return TRITON
    return CPU if roundings else REFERENCE
