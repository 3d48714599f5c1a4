"""The sentences that say what a plan does, or why there is none."""

from collections.abc import Sequence

from finback.core.placement import Capacity, StagePlacement
from finback.core.units import format_bytes
from finback.planner.memory.budgets import GPU_OVERHEAD, DeviceBudget
from finback.planner.memory.demand import DeviceDemand
from finback.planner.options import Options

_GTT = (
    "the kernel's GTT limit (ttm.pages_limit), which is separate from both the BIOS carve-out "
    "and free RAM"
)


def device_use(demand: DeviceDemand, stages: Sequence[StagePlacement], capacity: Capacity) -> str:
    """Say what a device's memory is spent on, and how many experts it offloads."""
    device = demand.device
    layers = [stage.layers for stage in demand.stages]
    own = [stage for stage in stages if stage.layers in layers]
    names = ", ".join((device.name, *device.followers))
    who = f"Each of {names}" if device.followers else names
    used = sum(stage.bytes for stage in own)
    weights = used - demand.working_bytes(capacity)
    used += demand.transit_bytes(capacity)
    text = (
        f"{who} takes {format_bytes(used)} of {format_bytes(device.budget)} "
        f"({_breakdown(demand, weights, capacity)})."
    )
    if device.gpu is None:
        mapped = sum(stage.file_bytes - stage.assembled_bytes for stage in demand.stages)
        which = "Another" if weights else "Its"
        text += f" {which} {format_bytes(mapped)} of weights are mapped from the file."
        if mapped > device.budget - used:
            text += " They do not fit in memory, so steps will wait for the disk."
    if cold := sum(stage.cold_experts for stage in own):
        lacking = format_bytes(demand.resident_weights - demand.room(capacity))
        text += f" It is {lacking} too small for all of its experts, so {cold:,} are cold."
        text += " Between prompts, most of the scratch holds experts too."
        if _held_by_gtt(device):
            text += f" For more speed, raise {_GTT}."
    return text


def pinning(stages: Sequence[StagePlacement], pinnable: int, room: int, options: Options) -> str:
    """Say how much of the experts the host pins, and why if that is not all."""
    pinned = sum(stage.pinned_bytes for stage in stages)
    if pinned == pinnable:
        return f"The host pins {format_bytes(pinned)} of experts."
    if not any(stage.disk_experts for stage in stages):
        return f"The host pins {format_bytes(pinned)} of experts, and the rest stay on the GPU."
    capped = options.pinned_limit is not None and options.pinned_limit < room
    cause = "of --pinned-ram" if capped else f"its budget leaves {format_bytes(room)} for them"
    return (
        f"The host pins only {format_bytes(pinned)} of {format_bytes(pinnable)} of experts, "
        f"because {cause}. The least used are read from the file, which is slower."
    )


def transit_refusal(needed: int, room: int, capacity: Capacity, options: Options) -> str:
    """Say that the host cannot hold the chunks between nodes, and what would help."""
    more = "free some RAM" if options.host_limit is None else "raise --host-ram"
    return (
        f"Chunks of {capacity.chunk:,} tokens take {format_bytes(needed)} of RAM on their way "
        f"between nodes, and {format_bytes(room)} is available. What would help: lower the "
        f"coordinator's --chunk; {more}."
    )


def refusal(demand: DeviceDemand, capacity: Capacity, options: Options) -> str:
    """Say by how much the model misses fitting on a device, and what would help."""
    device, short = demand.device, demand.shortfall(capacity)
    hybrid = demand.min_weights < demand.resident_weights
    kept = "Even with only the dense weights and the fewest experts, at" if hybrid else "At"
    available = f"{format_bytes(device.budget)} is available"
    if device.gpu:
        available += f" ({device.limited_by}, less {format_bytes(GPU_OVERHEAD)} for the driver)"
    return (
        f"The model does not fit on {device.label}: it is {format_bytes(short)} short. "
        f"{kept} a context of {capacity.ctx:,} it needs {format_bytes(device.budget + short)} "
        f"({_breakdown(demand, demand.min_weights, capacity)}), and {available}. "
        f"What would help: {'; '.join(_remedies(demand, options))}."
    )


def _remedies(demand: DeviceDemand, options: Options) -> list[str]:
    device, remedies = demand.device, []
    given = {
        "--ctx": options.ctx,
        "--chunk": options.chunk,
        "--max-streams": options.max_streams,
        "--pool-tokens": options.pool_tokens,
    }
    flags = [flag for flag, value in given.items() if value]
    if flags and demand.min_weights < device.budget:
        remedies.append(f"lower or leave out {' or '.join(flags)}")
    if options.shares:
        remedies.append("give it a smaller share in --split")
    if device.limited_by == "--gpu-vram":
        remedies.append("raise --gpu-vram")
    elif device.limited_by == "host RAM":
        remedies.append("free some RAM" if options.host_limit is None else "raise --host-ram")
    elif _held_by_gtt(device):
        remedies.append(f"raise {_GTT}")
    else:
        remedies.append("free memory on this GPU, or add another")
    if device.followers:
        remedies.append("leave out --tensor-parallel, which cannot leave experts in host memory")
        return remedies
    if device.gpu and not device.backend.can_offload:
        remedies.append("use the triton backend, which can leave experts in host memory")
    elif device.gpu and device.limited_by == "host RAM":
        remedies.append("set --gpu-vram to half of the RAM, to read cold experts from the disk")
    if device.gpu:
        remedies.append("run slowly with --devices cpu")
    elif demand.min_weights > device.budget // 2:
        remedies.append("use a GGUF of the usual types, which is mapped and need not fit")
    return remedies


def _held_by_gtt(device: DeviceBudget) -> bool:
    """Return whether an integrated AMD GPU's budget is set by the kernel's GTT limit."""
    nvidia = device.gpu is not None and device.gpu.architecture.startswith("sm_")
    return device.unified and device.limited_by == "free memory" and not nvidia


def _breakdown(demand: DeviceDemand, weights: int, capacity: Capacity) -> str:
    sizes = {
        "weights": weights,
        "KV cache": sum(stage.footprint.kv_cache(capacity) for stage in demand.stages),
        "scratch": sum(stage.scratch(capacity) for stage in demand.stages),
        "chunks between nodes": demand.transit_bytes(capacity),
    }
    return ", ".join(f"{name} {format_bytes(size)}" for name, size in sizes.items() if size)
