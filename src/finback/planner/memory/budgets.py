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

Bound = Literal["--gpu-vram", "free memory", "host RAM"]


@dataclass(frozen=True, kw_only=True)
class Device:
    """A device as one plan sees it."""

    name: str
    gpu: Gpu | None
    backend: Backend
    budget: int  # for weights, state and scratch
    bound: Bound  # what set the budget

    @property
    def label(self) -> str:
        return self.gpu.label if self.gpu else self.name

    @property
    def unified(self) -> bool:
        return self.gpu is not None and self.gpu.unified

    @property
    def can_be_hybrid(self) -> bool:
        """Not if its own memory is the host's and has run out: cold experts would have none."""
        return self.gpu is not None and self.backend.can_offload and self.bound != "host RAM"


def host_budget(hardware: Hardware, options: Options, *, pinning: bool = False) -> int:
    """Pinning a file that lies in RAM takes nothing more, so there it adds to what is free."""
    free = hardware.host_free + (hardware.model_in_ram if pinning else 0)
    if options.host_limit is not None:
        return min(options.host_limit, free)
    return free - min(DESKTOP_HEADROOM, hardware.host_free // 8)


def process_bytes(options: Options, *, drives_gpus: bool) -> int:
    """What the process itself takes of the host's budget."""
    if drives_gpus:
        return HOST_OVERHEAD
    # Free memory is measured with most of this in use already, and a small machine needs the rest.
    return 0 if options.host_limit is None else CPU_OVERHEAD


def budget_devices(names: Sequence[str], hardware: Hardware, options: Options) -> list[Device]:
    """One `Device` for each name. A name that repeats gives equal ones, which share a budget."""
    gpus = {name: _find_gpu(hardware, name) for name in names if name != "cpu"}
    limits = _gpu_limits(hardware, options)
    process = process_bytes(options, drives_gpus=bool(gpus))
    if options.host_limit is not None and options.host_limit < process:
        raise DeviceError(
            f"--host-ram is {format_bytes(options.host_limit)}, and the process itself needs "
            f"{format_bytes(process)}."
        )
    host = max(host_budget(hardware, options) - process, 0)
    unified = sum(gpu.unified for gpu in gpus.values())
    # The CPU maps its weights, so beside a unified GPU it needs only a small part.
    for_cpu = 0 if "cpu" not in names else host // 8 if unified else host

    def device(name: str) -> Device:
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
            return Device(name=name, gpu=None, backend=backend, budget=for_cpu, bound="host RAM")
        bounds: list[tuple[int, Bound]] = [(gpu.free, "free memory")]
        if (limit := limits[name]) is not None:
            bounds.append((limit, "--gpu-vram"))
        if gpu.unified:
            bounds.append(((host - for_cpu) // unified, "host RAM"))
        room, bound = min(bounds)
        budget = max(room - GPU_OVERHEAD, 0)
        return Device(name=name, gpu=gpu, backend=backend, budget=budget, bound=bound)

    return [device(name) for name in names]


def _find_gpu(hardware: Hardware, name: str) -> Gpu:
    for gpu in hardware.gpus:
        if gpu.device == name:
            return gpu
    present = ", ".join([*(gpu.label for gpu in hardware.gpus), "cpu"])
    raise DeviceError(f"There is no device {name}. The devices here are: {present}.")


def _gpu_limits(hardware: Hardware, options: Options) -> dict[str, int | None]:
    """`--gpu-vram` follows the order of the GPUs named, or else of all that there are."""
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
