"""Finds out whether the GPUs could hold the model several times over, as independent servers."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from finback.core.errors import DeviceError, OptionError
from finback.core.placement import LOCAL, Capacity
from finback.hardware.devices import Hardware
from finback.planner.memory.budgets import GPU_OVERHEAD, budget_devices
from finback.planner.options import Options
from finback.planner.plan import plan
from finback.weights.checkpoint import Checkpoint


def find_replicas(
    checkpoint: Checkpoint, machines: Mapping[str, Hardware], options: Options, capacity: Capacity
) -> tuple[tuple[str, ...], ...]:
    """Return the devices of each replica, or nothing if there would not be two.

    A replica is consecutive GPUs of one machine that hold the model with no cold experts, at the
    context, the chunk and the slots of `capacity`. `options` are the local machine's.
    """
    common = Options(
        ctx=capacity.ctx,
        chunk=capacity.chunk,
        max_streams=capacity.slots,
        pool_tokens=options.pool_tokens,
        tensor_parallel=options.tensor_parallel,
        backend=options.backend,
    )
    replicas = [
        tuple(device if name == LOCAL else f"{name}/{device}" for device in group)
        for name, hardware in machines.items()
        for group in _groups(
            checkpoint, _within_budgets(hardware, options) if name == LOCAL else hardware, common
        )
    ]
    return tuple(replicas) if len(replicas) > 1 else ()


def _within_budgets(hardware: Hardware, options: Options) -> Hardware:
    """Keep only the GPUs that `--devices` allows, with the memory that `--gpu-vram` does."""
    names = options.named_devices or [gpu.device for gpu in hardware.gpus]
    budgets = budget_devices(list(dict.fromkeys(names)), hardware, options)
    gpus = (replace(each.gpu, free=each.budget + GPU_OVERHEAD) for each in budgets if each.gpu)
    return replace(hardware, gpus=tuple(gpus))


def _groups(checkpoint: Checkpoint, hardware: Hardware, options: Options) -> Iterator[list[str]]:
    weights = sum(tensor.nbytes for tensor in checkpoint.tensors.values())
    group: list[str] = []
    for gpu in hardware.gpus:
        group.append(gpu.device)
        if sum(each.free for each in hardware.gpus if each.device in group) < weights:
            continue  # planning expert offload would only take time
        with suppress(DeviceError, OptionError):
            stages = plan(checkpoint, hardware, replace(options, devices=group)).stages
            if not any(stage.hybrid for stage in stages):
                yield group
                group = []
