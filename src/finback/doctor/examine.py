"""The full examination behind `finback doctor`: every check, then a real kernel on each device."""

from collections.abc import Iterator

from finback.core.units import format_bytes
from finback.doctor import checks
from finback.doctor.checks import Finding
from finback.doctor.install import probe_drivers, probe_toolchain, probe_torch
from finback.hardware.devices import Gpu, probe


def examine() -> Iterator[Finding]:
    """Yield a finding for each check of this machine, as soon as it is known."""
    try:
        build = probe_torch()
    except (ImportError, OSError) as error:  # OSError: one of its libraries is missing
        yield Finding(f"torch cannot be imported: {error}.", "Reinstall torch.")
        return
    hardware = probe()
    yield Finding(f"torch {build.version}, built for {build.target}")
    yield Finding(f"cpu: {format_bytes(hardware.host_free)} of memory free")
    yield _run_cpu_kernel()
    if not hardware.gpus:
        missing = checks.check_missing_gpus(build, probe_drivers())
        yield from missing or [Finding("No GPU was found, so models run on the CPU.")]
        return

    toolchain = probe_toolchain()
    tools = checks.check_toolchain(toolchain, on_gpu=True)
    yield from tools
    for gpu in hardware.gpus:
        memory = f"{format_bytes(gpu.free)} of {format_bytes(gpu.total)} free"
        yield Finding(f"{gpu.label}: {gpu.architecture}, {memory}")
        problems = checks.check_gpu(gpu, build, toolchain)
        yield from problems
        if not problems and not any(finding.fix for finding in tools):
            yield _run_kernel(gpu)


def _run_cpu_kernel() -> Finding:
    try:
        from finback.ops.cpu.selftest import run_selftest

        return Finding(f"cpu: compiled and ran a kernel, with {run_selftest()}")
    except Exception as error:  # from llvmlite, the system or the result
        return Finding(
            f"The CPU failed to run a kernel: {type(error).__name__}: {error}",
            "Run `pip install --force-reinstall llvmlite`, or pass --backend reference.",
        )


def _run_kernel(gpu: Gpu) -> Finding:
    try:
        from finback.ops.triton.selftest import run_selftest

        run_selftest(gpu.device)
    except Exception as error:  # from Triton, the C compiler, the driver or the result
        return Finding(
            f"{gpu.label} failed to run a Triton kernel: {type(error).__name__}: {error}",
            "Check that the GPU has free memory, delete ~/.triton/cache and reinstall torch.",
        )
    return Finding(f"{gpu.label} compiled and ran a Triton kernel")
