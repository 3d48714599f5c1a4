"""The usual broken installs and their fixes, as pure functions of probed facts."""

import re
from dataclasses import dataclass

from finback.doctor.install import Drivers, Toolchain, TorchBuild, Vendor
from finback.hardware.devices import Gpu

TRIED_TORCH = "torch==2.11.*"  # as in scripts/install-torch.sh
OLDEST_TRITON = (3, 6)  # comes with that torch, and is the oldest that compiles the kernels
NEWEST_TRITON = (3, 9)  # as in the Makefile's `test-newest`
MIN_SM = 80  # the kernels multiply in bf16
_MIN_DRIVERS = ((13, 580), (12, 525))  # (CUDA's major version, the driver that it needs)
_FLAVOURS = ((580, "cu130"), (570, "cu128"), (0, "cu126"))  # (the least driver, torch's build)
_FIRST_BLACKWELL = 100  # the CUDA 12.6 build stops at Hopper
_BLACKWELLS_OF_CUDA_12 = ("sm_100", "sm_120")  # these also run under drivers 570 to 579
_THOR = "sm_110"  # only the assembler of CUDA 13 knows a Jetson Thor by this name


@dataclass(frozen=True)
class Finding:
    """The result of one check: a plain fact, a caution, or a problem with its fix."""

    summary: str
    fix: str | None = None  # None unless it stops a load
    caution: bool = False  # worth a line in the log all the same

    def __str__(self) -> str:
        return f"{self.summary} {self.fix}" if self.fix else self.summary


def check_missing_gpus(build: TorchBuild, drivers: Drivers) -> list[Finding]:
    """Explain why torch sees no GPU. The list is empty if the machine has none."""
    # A build serves one vendor, so say nothing of another's GPU when its own is at fault.
    vendors = (build.vendor,) if build.vendor in drivers.vendors else drivers.vendors
    return [_why_unusable(vendor, build, drivers) for vendor in vendors if vendor]


def _why_unusable(vendor: Vendor, build: TorchBuild, drivers: Drivers) -> Finding:
    present = f"This machine has an {vendor} GPU, but"
    if vendor == "NVIDIA" and drivers.nvidia_version is None:
        return Finding(
            f"{present} its driver does not answer (nvidia-smi is missing or fails).",
            "Install NVIDIA's driver and reboot. Start a container with --gpus all.",
        )
    if vendor == "AMD" and drivers.amd_access == "absent":
        return Finding(
            f"{present} its compute driver is not loaded (there is no /dev/kfd).",
            "Load the amdgpu module. Start a container with --device /dev/kfd --device /dev/dri.",
        )
    if vendor == "AMD" and drivers.amd_access == "denied":
        return Finding(
            f"{present} this user may not open /dev/kfd.",
            "Run `sudo usermod -aG render,video $USER` and log in again.",
        )
    if build.vendor != vendor:
        return Finding(
            f"{present} torch {build.version} is built for {build.target}.",
            f"Run `{_torch_command(vendor, drivers)}`.",
        )
    if drivers.hidden_by:
        return Finding(
            f"{present} torch sees none with {' and '.join(drivers.hidden_by)}.",
            "Unset that, or set it to a GPU that exists.",
        )
    needed = dict(_MIN_DRIVERS).get(_major(build.runtime), 0)
    if vendor == "NVIDIA" and _major(drivers.nvidia_version) < needed:
        fix = f"Upgrade the driver to {needed} or later"
        if _major(drivers.nvidia_version) >= _MIN_DRIVERS[-1][1]:
            fix += f", or run `{_torch_command(vendor, drivers)}`"
        return Finding(
            f"{present} driver {drivers.nvidia_version} is too old for the CUDA {build.runtime} "
            f"of torch {build.version}.",
            f"{fix}.",
        )
    return Finding(
        f"{present} torch {build.version} cannot open it: {build.error or 'it gives no reason'}.",
        f"Reboot if the driver has just changed; else run `{_torch_command(vendor, drivers)}`.",
    )


def check_gpu(gpu: Gpu, build: TorchBuild, tools: Toolchain) -> list[Finding]:
    """Check that a GPU can run both torch's kernels and finback's."""
    return check_architecture(gpu, build) + check_kernel_target(gpu, tools)


def check_architecture(gpu: Gpu, build: TorchBuild) -> list[Finding]:
    """Check that torch's own kernels were built for a GPU that it sees."""
    if not build.architectures or any(_runs(b, gpu.architecture) for b in build.architectures):
        return []
    if build.vendor == "AMD":
        fix = (
            f"Run `{_pip_command('rocm7.2')}`, or install AMD's own build of torch for "
            f"{gpu.architecture}."
        )
    else:
        fix = f"Run `{_pip_command(_flavour_for(gpu, build))}`."
    summary = (
        f"{gpu.label} is {gpu.architecture}, and torch {build.version} is built only for "
        f"{', '.join(build.architectures)}."
    )
    return [Finding(summary, fix)]


def _flavour_for(gpu: Gpu, build: TorchBuild) -> str:
    """A build of torch for an NVIDIA GPU, which needs no newer driver than the one that runs it."""
    if _major(gpu.architecture) < _FIRST_BLACKWELL:
        return "cu126"
    driver_may_be_old = gpu.architecture in _BLACKWELLS_OF_CUDA_12 and _major(build.runtime) < 13
    return "cu128" if driver_may_be_old else "cu130"


def _runs(built: str, actual: str) -> bool:
    """Return whether code built for one architecture runs on a GPU of another."""
    if built.endswith("-generic"):  # one of AMD's families: gfx11-generic, gfx10-3-generic
        return actual.startswith(built.removesuffix("-generic").replace("-", ""))
    if built.startswith("compute_"):  # PTX, which the driver compiles for anything newer
        return _major(built) <= _major(actual)
    if built.startswith("sm_"):  # a binary also serves the later chips of its generation
        return _major(built) <= _major(actual) and _major(built) // 10 == _major(actual) // 10
    return built.partition(":")[0] == actual


def check_kernel_target(gpu: Gpu, tools: Toolchain) -> list[Finding]:
    """Check that finback's kernels can be compiled for a GPU."""
    if gpu.architecture.startswith("sm_") and _major(gpu.architecture) < MIN_SM:
        summary = f"{gpu.label} is {gpu.architecture}, and the kernels need sm_{MIN_SM} (Ampere)."
        return [Finding(summary, "Run slowly with --backend reference or --devices cpu.")]
    if gpu.architecture == _THOR and 0 < _major(tools.blackwell_ptxas) < 13:
        summary = f"{gpu.label} is {_THOR}, which Triton's ptxas {tools.blackwell_ptxas} rejects."
        fix = "Set TRITON_PTXAS_BLACKWELL_PATH to CUDA 13's, such as /usr/local/cuda/bin/ptxas."
        return [Finding(summary, fix)]
    return []


def check_toolchain(tools: Toolchain, *, on_gpu: bool) -> list[Finding]:
    """Check that Triton can run kernels: compiled on a GPU, or in its interpreter on the CPU."""
    findings = [_check_triton(tools)]
    if on_gpu:
        findings += [_check_compiler(tools), _check_headers(tools)]
    if tools.triton_version and tools.interpreting == on_gpu:
        findings.append(
            Finding("TRITON_INTERPRET is set, so no kernel would run on the GPU.", "Unset it.")
            if on_gpu
            else Finding(
                "The triton backend runs on the CPU only in Triton's interpreter.",
                "Use the cpu backend, or set TRITON_INTERPRET=1 to test kernels.",
            )
        )
    return findings


def _check_triton(tools: Toolchain) -> Finding:
    fix = "A GPU build of torch brings the right one: reinstall torch without --no-deps."
    if tools.triton_version is None:
        return Finding(f"Triton cannot be imported: {tools.triton_error}.", fix)
    version = _numbers(tools.triton_version)[:2]
    oldest, newest = (".".join(map(str, each)) for each in (OLDEST_TRITON, NEWEST_TRITON))
    if version < OLDEST_TRITON:
        return Finding(f"Triton {tools.triton_version} is older than {oldest}.", fix)
    if version > NEWEST_TRITON:
        return Finding(
            f"Triton {tools.triton_version} is untried: the kernels are tested with {oldest}, "
            f"which comes with {TRIED_TORCH}, and with {newest}.",
            caution=True,
        )
    return Finding(f"Triton {tools.triton_version}")


def _check_compiler(tools: Toolchain) -> Finding:
    if tools.compiler:
        return Finding(f"C compiler {tools.compiler}")
    if tools.chosen_compiler is not None:
        return Finding(
            f"Triton needs a C compiler, and CC={tools.chosen_compiler!r} is not a program.",
            "Unset CC, or set it to a compiler.",
        )
    return Finding(
        "Triton needs a C compiler, and neither gcc nor clang is on the PATH.",
        "Run `sudo apt install build-essential` or `sudo dnf install gcc`.",
    )


def _check_headers(tools: Toolchain) -> Finding:
    version = tools.python_version
    if tools.python_headers:
        return Finding(f"Python {version} headers")
    return Finding(
        "Triton needs Python's headers, and Python.h is missing.",
        f"Run `sudo apt install python{version}-dev` or `sudo dnf install python{version}-devel`.",
    )


def _torch_command(vendor: Vendor, drivers: Drivers) -> str:
    if vendor == "AMD":
        return _pip_command("rocm7.2")
    driver = _major(drivers.nvidia_version)
    return _pip_command(next(flavour for least, flavour in _FLAVOURS if driver >= least))


def _pip_command(flavour: str) -> str:
    index = f"https://download.pytorch.org/whl/{flavour}"
    return f"pip install --force-reinstall '{TRIED_TORCH}' --index-url {index}"


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"[0-9]+", text)))


def _major(text: str | None) -> int:
    """Return the first number in a version or in an architecture's name, or 0."""
    return next(iter(_numbers(text or "")), 0)
