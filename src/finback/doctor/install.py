"""Probes the software and the drivers on this machine. `checks` says what the facts mean."""

import os
import shutil
import subprocess
import sysconfig
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from finback.hardware import host

Vendor = Literal["NVIDIA", "AMD"]
Access = Literal["granted", "denied", "absent"]

_PCI_VENDORS: tuple[tuple[str, Vendor], ...] = (("0x10de", "NVIDIA"), ("0x1002", "AMD"))
_PCI_GPU_CLASSES = ("0x03", "0x12")  # display controllers, and accelerators such as the MI300
_HIDING_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


@dataclass(frozen=True, kw_only=True)
class TorchBuild:
    """The installed torch, and the GPUs that it was built for."""

    version: str
    vendor: Vendor | None = None  # None for a CPU build
    runtime: str = ""  # the version of CUDA or ROCm that it was built with
    architectures: tuple[str, ...] = ()  # empty when it sees no GPU
    error: str = ""  # torch's own account of why it sees no GPU

    @property
    def target(self) -> str:
        return f"{self.vendor} GPUs" if self.vendor else "the CPU only"


@dataclass(frozen=True, kw_only=True)
class Drivers:
    """The GPUs as the operating system sees them, whatever torch makes of them."""

    vendors: tuple[Vendor, ...] = ()
    nvidia_version: str | None = None  # None unless the driver answers
    amd_access: Access = "absent"  # to /dev/kfd
    hidden_by: tuple[str, ...] = ()  # settings such as CUDA_VISIBLE_DEVICES=''


@dataclass(frozen=True, kw_only=True)
class Toolchain:
    """Triton, and what it needs to build its launchers."""

    triton_version: str | None
    triton_error: str = ""
    interpreting: bool = False
    blackwell_ptxas: str | None = None  # the version of the assembler that Triton would use there
    compiler: str | None
    chosen_compiler: str | None = None  # the value of CC
    python_version: str
    python_headers: bool


def probe_torch() -> TorchBuild:
    import torch

    vendor: Vendor | None = None
    if torch.version.hip:
        vendor = "AMD"
    elif torch.version.cuda:
        vendor = "NVIDIA"
    error = ""
    if vendor and not torch.cuda.is_available():
        try:
            torch.cuda.init()
        except RuntimeError as failure:
            error = str(failure).partition("\n")[0]
    return TorchBuild(
        version=str(torch.__version__),
        vendor=vendor,
        runtime=torch.version.hip or torch.version.cuda or "",
        architectures=tuple(torch.cuda.get_arch_list()),
        error=error,
    )


def probe_drivers() -> Drivers:
    """Find the GPUs' vendors and drivers without torch.

    WSL and some containers show no PCI bus, so a working driver also counts as a GPU.
    """
    nvidia_version = _nvidia_driver_version()
    kfd = host.ROOT / "dev/kfd"
    vendors = _pci_gpu_vendors(host.ROOT / "sys/bus/pci/devices")
    if nvidia_version:
        vendors.add("NVIDIA")
    if kfd.exists():
        vendors.add("AMD")
    amd_access: Access = "denied" if kfd.exists() else "absent"
    if os.access(kfd, os.R_OK | os.W_OK):
        amd_access = "granted"
    return Drivers(
        vendors=tuple(vendor for _, vendor in _PCI_VENDORS if vendor in vendors),
        nvidia_version=nvidia_version,
        amd_access=amd_access,
        hidden_by=tuple(
            f"{name}={os.environ[name]!r}" for name in _HIDING_VARIABLES if name in os.environ
        ),
    )


def _pci_gpu_vendors(devices: Path) -> set[Vendor]:
    found: set[Vendor] = set()
    for device in devices.glob("*"):
        try:
            kind, maker = (device / "class").read_text(), (device / "vendor").read_text()
        except OSError:
            continue
        if kind.startswith(_PCI_GPU_CLASSES):
            found.update(vendor for code, vendor in _PCI_VENDORS if maker.strip() == code)
    return found


def _nvidia_driver_version() -> str | None:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return next(iter(answer.stdout.splitlines()), "").strip() or None


def probe_toolchain() -> Toolchain:
    """Find Triton, and look for the C compiler and Python's headers where Triton does."""
    try:
        import triton

        version, error, interpreting = triton.__version__, "", triton.knobs.runtime.interpret
    except Exception as failure:  # a mismatched Triton fails in many ways
        version, error, interpreting = None, str(failure), False
    chosen = os.environ.get("CC")
    compilers = ("gcc", "clang") if chosen is None else (chosen,)
    # Debian's own scheme points below /usr/local, where its headers are not.
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    return Toolchain(
        triton_version=version,
        triton_error=error,
        interpreting=interpreting,
        blackwell_ptxas=_blackwell_ptxas(),
        compiler=next(filter(None, map(shutil.which, compilers)), None),
        chosen_compiler=chosen,
        python_version=sysconfig.get_python_version(),
        python_headers=Path(sysconfig.get_path("include", scheme), "Python.h").exists(),
    )


def _blackwell_ptxas() -> str | None:
    try:
        from triton import knobs

        return str(knobs.nvidia.ptxas_blackwell.version)
    except Exception:  # Triton is broken, or is a build without NVIDIA's tools
        return None
