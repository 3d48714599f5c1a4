"""What a plan may spend on each device and on the host. Shared memory is counted once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from finback.core.errors import DeviceError, OptionError
from finback.core.units import GIB, MIB, format_bytes
from finback.hardware.devices import Gpu, Hardware
from finback.ops.backend import BACKENDS, Backend, default_backend
from finback.planner.options import Options

GPU_OVERHEAD = GIB  # on each GPU: the driver's context and the kernels' code
HOST_OVERHEAD = 3 * GIB  # of a process that drives GPUs: libraries, and pinned transfer buffers
CPU_OVERHEAD = 512 * MIB  # of any other: Python, torch and the tokenizer
DESKTOP_HEADROOM = 4 * GIB  # left to other programs, or an eighth of what is free if that is less

LimitedBy = Literal["--gpu-vram", "free memory", "host RAM"]


@dataclass(frozen=True, kw_only=True)
class DeviceBudget:
    """A device, with the backend that it would run and the memory that a plan may spend on it."""

    name: str
    gpu: Gpu | None
    backend: Backend
    budget: int  # bytes for the weights, the KV cache and the scratch
    limited_by: LimitedBy  # what set the budget
    followers: tuple[str, ...] = ()  # a tensor split's other ranks, which each have this budget

    @property
    def label(self) -> str:
        return "+".join((self.gpu.label if self.gpu else self.name, *self.followers))

    @property
    def unified(self) -> bool:
        return self.gpu is not None and self.gpu.unified

    @property
    def can_offload(self) -> bool:
        """Whether routed experts may be offloaded from this device to host memory.

        They may not if the device's own memory is the host's and has run out, or in a tensor split.
        """
        if self.followers:
            return False
        return self.gpu is not None and self.backend.can_offload and self.limited_by != "host RAM"


def host_budget(hardware: Hardware, options: Options, *, pinning: bool = False) -> int:
    """Return the bytes of host RAM that a plan may spend.

    Pinning a file that lies in RAM takes nothing more, so with `pinning` its size counts as free.
    """
    free = hardware.host_free + (hardware.model_in_ram if pinning else 0)
    if options.host_limit is not None:
        return min(options.host_limit, free)
    return free - min(DESKTOP_HEADROOM, hardware.host_free // 8)


def process_bytes(options: Options, *, drives_gpus: bool) -> int:
    """Return what the process itself takes of the host's budget."""
    if drives_gpus:
        return HOST_OVERHEAD
    # Free memory is measured with most of this in use already, and a small machine needs the rest.
    return 0 if options.host_limit is None else CPU_OVERHEAD


def host_left(hardware: Hardware, options: Options, *, drives_gpus: bool, processes: int) -> int:
    """Return the host's budget, less what a node's processes themselves take."""
    taken = processes * process_bytes(options, drives_gpus=drives_gpus)
    return max(host_budget(hardware, options) - taken, 0)


def budget_devices(
    names: Sequence[str], hardware: Hardware, options: Options
) -> list[DeviceBudget]:
    """Return a budget for each device named. Stages on a device that is named twice share one."""
    gpus = {name: _find_gpu(hardware, name) for name in names if name != "cpu"}
    limits = _gpu_limits(hardware, options)
    process = process_bytes(options, drives_gpus=bool(gpus))
    if options.host_limit is not None and options.host_limit < process:
        raise DeviceError(
            f"--host-ram is {format_bytes(options.host_limit)}, and the process itself needs "
            f"{format_bytes(process)}."
        )
    followers = len(names) - len(names) // options.ranks
    host = host_left(hardware, options, drives_gpus=bool(gpus), processes=1 + followers)
    unified = len([gpu for gpu in gpus.values() if gpu.unified])
    # The CPU maps its weights, so beside a unified GPU it needs only a small part.
    for_cpu = 0
    if "cpu" in names:
        for_cpu = host // 8 if unified else host

    def device(name: str) -> DeviceBudget:
        gpu = gpus.get(name)
        backend = default_backend(on_gpu=gpu is not None, roundings=options.roundings)
        if options.backend:
            backend = BACKENDS[options.backend]
        if gpu and not backend.runs_on_gpu:
            raise OptionError(
                f"The {backend.name} backend cannot run on {name}. Pass --devices cpu."
            )
        if not (options.roundings or backend.can_skip_roundings):
            raise OptionError("Only the reference backend can turn the roundings off.")
        if gpu is None:
            return DeviceBudget(
                name=name, gpu=None, backend=backend, budget=for_cpu, limited_by="host RAM"
            )
        bounds: list[tuple[int, LimitedBy]] = [(gpu.free, "free memory")]
        if (limit := limits[name]) is not None:
            bounds.append((limit, "--gpu-vram"))
        if gpu.unified:
            bounds.append(((host - for_cpu) // unified, "host RAM"))
        room, limited_by = min(bounds)
        budget = max(room - GPU_OVERHEAD, 0)
        return DeviceBudget(
            name=name, gpu=gpu, backend=backend, budget=budget, limited_by=limited_by
        )

    return [device(name) for name in names]


def _find_gpu(hardware: Hardware, name: str) -> Gpu:
    for gpu in hardware.gpus:
        if gpu.device == name:
            return gpu
    present = ", ".join([*(gpu.label for gpu in hardware.gpus), "cpu"])
    raise DeviceError(f"There is no device {name}. The devices here are: {present}.")


def _gpu_limits(hardware: Hardware, options: Options) -> dict[str, int | None]:
    """Match the sizes in `--gpu-vram` to the GPUs named, or else to all GPUs, in order."""
    names = options.named_devices or [gpu.device for gpu in hardware.gpus]
    gpus = [name for name in dict.fromkeys(names) if name != "cpu"]
    limits = options.gpu_limits or (None,)
    if len(limits) == 1:
        return dict.fromkeys(gpus, limits[0])
    if len(limits) != len(gpus):
        raise OptionError(
            f"--gpu-vram takes one size, or one for each GPU, and has {len(limits)} for "
            f"{len(gpus)} ({', '.join(gpus) or 'no GPU is in use'})."
        )
    return dict(zip(gpus, limits, strict=True))
