"""Groups devices into the stages of a tensor split, each of which is then planned as one device."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from finback.core.errors import DeviceError, OptionError
from finback.core.placement import Shard
from finback.hardware.devices import Hardware
from finback.planner.memory.budgets import GPU_OVERHEAD, DeviceBudget
from finback.weights.checkpoint import Checkpoint
from finback.weights.formats import TILE_COLUMNS
from finback.weights.shards import shard_config, shard_tensor


def default_devices(hardware: Hardware, ranks: int) -> list[str]:
    """Choose the devices: whole groups of the best kind of GPU, or else one group on the CPU."""
    if not hardware.gpus:
        return ["cpu"] * ranks
    counts = Counter(gpu.name for gpu in hardware.gpus)
    enough = [gpu for gpu in hardware.gpus if counts[gpu.name] >= ranks]
    if not enough:
        present = ", ".join(gpu.label for gpu in hardware.gpus)
        raise DeviceError(
            f"--tensor-parallel {ranks} needs {ranks} GPUs of one kind, and this machine has "
            f"{present}."
        )
    best = max(enough, key=lambda gpu: gpu.total).name
    alike = [gpu for gpu in enough if gpu.name == best]
    freest = sorted(alike, key=lambda gpu: -gpu.free)[: len(alike) // ranks * ranks]
    return [gpu.device for gpu in alike if gpu in freest]


def group_devices(
    checkpoint: Checkpoint, devices: Sequence[DeviceBudget], ranks: int
) -> list[DeviceBudget]:
    """Turn each `ranks` consecutive devices into one, with the budget of its poorest rank."""
    groups = [tuple(devices[first : first + ranks]) for first in range(0, len(devices), ranks)]
    # Like a device that is named twice, a group that is named twice has one budget for both.
    sharers = Counter(device for group in set(groups) for device in group)

    def share(device: DeviceBudget) -> int:
        contexts = GPU_OVERHEAD * (devices.count(device) - 1) if device.gpu else 0
        return max(device.budget - contexts, 0) // sharers[device]

    def joined(group: Sequence[DeviceBudget]) -> DeviceBudget:
        # Other kernels would give other bits, and the ranks would then choose different experts.
        if len({device.gpu and device.gpu.name for device in group}) > 1:
            raise OptionError(
                "The ranks of a tensor split must be the same kind of device, and these are not: "
                f"{', '.join(device.label for device in group)}."
            )
        poorest, followers = min(group, key=share), tuple(device.name for device in group[1:])
        return replace(
            group[0], followers=followers, budget=share(poorest), limited_by=poorest.limited_by
        )

    _check_division(checkpoint, ranks, tiles=any(each.backend.gpu_kernels for each in devices))
    return [joined(group) for group in groups]


def _check_division(checkpoint: Checkpoint, ranks: int, *, tiles: bool) -> None:
    """Raise an `OptionError` unless the model divides so, and with `tiles` into whole tiles."""
    last = Shard(ranks - 1, ranks)
    shard_config(checkpoint.config, last)
    for tensor in checkpoint.tensors.values():
        inputs = shard_tensor(checkpoint, tensor, last).shape[-1]
        if tiles and len(tensor.shape) > 1 and inputs != tensor.shape[-1] and inputs % TILE_COLUMNS:
            raise OptionError(
                f"--tensor-parallel {ranks} would leave a rank {inputs} inputs of {tensor.name}, "
                f"and the GPU's kernels need a multiple of {TILE_COLUMNS}. This model is too small."
            )
