"""From a checkpoint's header, the hardware and the options to a `Placement`. A pure function."""

from dataclasses import dataclass

from finback.core.config import Config
from finback.core.errors import DeviceError, OptionError
from finback.core.placement import Backend, Capacity, Placement, StagePlacement
from finback.core.units import GIB, MIB, format_bytes
from finback.model.footprint import scratch_bytes, state_bytes
from finback.planner.hardware import Gpu, Hardware
from finback.planner.options import Options
from finback.planner.sizing import Defaults, choose_capacity, grow_pool
from finback.weights.checkpoint import Checkpoint

GPU_DEFAULTS = Defaults(chunk=8192, slots=32, state_bytes=4 * GIB)
CPU_DEFAULTS = Defaults(chunk=512, slots=8, state_bytes=256 * MIB)  # too slow to fill more
GPU_HEADROOM = GIB  # for kernel code, graphs and the allocator's rounding


@dataclass(frozen=True, kw_only=True)
class _Candidate:
    """A device that could take the model."""

    device: str
    label: str  # for messages
    why: str
    budget: int
    defaults: Defaults
    backend: Backend
    maps_weights: bool  # mapped weights can be evicted, so they count against no budget


@dataclass(frozen=True, kw_only=True)
class _Footprint:
    """The memory that a stage takes on its device, by capacity."""

    config: Config
    layers: range
    weights: int
    backend: Backend
    roundings: bool

    def state(self, capacity: Capacity) -> int:
        return state_bytes(self.config, self.layers, capacity, roundings=self.roundings)

    def scratch(self, capacity: Capacity) -> int:
        return scratch_bytes(self.config, capacity, self.backend)

    def total(self, capacity: Capacity) -> int:
        return self.weights + self.state(capacity) + self.scratch(capacity)

    def itemised(self, capacity: Capacity) -> str:
        parts = {
            "weights": self.weights,
            "state": self.state(capacity),
            "scratch": self.scratch(capacity),
        }
        return ", ".join(f"{name} {format_bytes(size)}" for name, size in parts.items() if size)


def plan(checkpoint: Checkpoint, hardware: Hardware, options: Options) -> Placement:
    """Put the whole model on the device named, or else on the best one that holds it."""
    config = checkpoint.config
    if options.ctx and options.ctx > config.max_context:
        raise OptionError(
            f"ctx is {options.ctx:,}, and this model's context is at most "
            f"{config.max_context:,} tokens."
        )
    tensors = checkpoint.require(range(config.layers), embedding=True, head=True)
    weights = sum(tensor.nbytes for tensor in tensors)
    refusals: list[tuple[int, DeviceError]] = []
    for candidate in _candidates(hardware, options):
        try:
            return _place_whole(config, weights, candidate, options)
        except DeviceError as refusal:
            refusals.append((candidate.budget, refusal))
    raise max(refusals, key=lambda entry: entry[0])[1]  # the nearest miss


def _candidates(hardware: Hardware, options: Options) -> list[_Candidate]:
    """Best first. The CPU is never a fallback for a GPU that is too small."""
    named = options.named_devices
    if named == ("cpu",):
        return [_cpu(hardware, "was named")]
    if named:
        return [_gpu(_find_gpu(hardware, named[0]), "was named")]
    if not hardware.gpus:
        return [_cpu(hardware, "was chosen because torch sees no GPU")]
    # An integrated GPU reports much of the host's memory, but is slower than a card beside it.
    ranked = sorted(hardware.gpus, key=lambda gpu: (gpu.integrated, -gpu.free))
    why = "is the only GPU" if len(ranked) == 1 else "is the best GPU that holds the model"
    return [_gpu(gpu, why) for gpu in ranked]


def _find_gpu(hardware: Hardware, device: str) -> Gpu:
    for gpu in hardware.gpus:
        if gpu.device == device:
            return gpu
    present = ", ".join([*(gpu.label for gpu in hardware.gpus), "cpu"])
    raise DeviceError(f"There is no device {device}. torch sees only: {present}.")


def _gpu(gpu: Gpu, why: str) -> _Candidate:
    return _Candidate(
        device=gpu.device,
        label=gpu.label,
        why=why,
        budget=max(gpu.free - GPU_HEADROOM, 0),
        defaults=GPU_DEFAULTS,
        backend="triton",
        maps_weights=False,
    )


def _cpu(hardware: Hardware, why: str) -> _Candidate:
    return _Candidate(
        device="cpu",
        label="cpu",
        why=why,
        budget=hardware.host_free,
        defaults=CPU_DEFAULTS,
        backend="reference",
        maps_weights=True,
    )


def _place_whole(
    config: Config, weights: int, candidate: _Candidate, options: Options
) -> Placement:
    backend, budget = options.backend or candidate.backend, candidate.budget
    if not options.roundings and backend != "reference":
        raise OptionError("Only the reference backend can turn the roundings off.")
    footprint = _Footprint(
        config=config,
        layers=range(config.layers),
        weights=0 if candidate.maps_weights else weights,
        backend=backend,
        roundings=options.roundings,
    )
    capacity = choose_capacity(
        options, candidate.defaults, config.max_context, lambda c: footprint.total(c) <= budget
    )
    needed = footprint.total(capacity)
    if needed > budget:
        raise DeviceError(_shortfall(candidate, footprint, capacity, options))

    # Extra pages take at most half of what is left, so that other programs still find room.
    ceiling, most_state = (needed + budget) // 2, candidate.defaults.state_bytes
    capacity = grow_pool(
        capacity, lambda c: footprint.state(c) <= most_state and footprint.total(c) <= ceiling
    )
    stage = StagePlacement(
        device=candidate.device,
        layers=footprint.layers,
        embedding=True,
        head=True,
        backend=backend,
        bytes=footprint.total(capacity),
        budget=budget,
    )
    reason = (
        f"{candidate.label} {candidate.why}. The model takes {format_bytes(stage.bytes)} of "
        f"{format_bytes(budget)} available ({footprint.itemised(capacity)})."
    )
    if candidate.maps_weights:
        reason += f" Its {format_bytes(weights)} of weights are mapped from the file."
        if weights > budget - stage.bytes:
            reason += " They do not fit in memory, so steps will wait for the disk."
    return Placement(stages=(stage,), capacity=capacity, reason=reason)


def _shortfall(
    candidate: _Candidate, footprint: _Footprint, capacity: Capacity, options: Options
) -> str:
    needed = footprint.total(capacity)
    given = {"--ctx": options.ctx, "--chunk": options.chunk, "--max-streams": options.max_streams}
    flags = [flag for flag, value in given.items() if value]
    if flags and footprint.weights < candidate.budget:
        advice = f"Lower or leave out {' or '.join(flags)}."
    elif candidate.maps_weights:
        advice = "Free some memory."
    else:
        advice = "Free memory on this GPU, use a larger one, or run slowly with --devices cpu."
    return (
        f"The model does not fit on {candidate.label}: it is "
        f"{format_bytes(needed - candidate.budget)} short. At a context of {capacity.ctx:,} it "
        f"needs {format_bytes(needed)} ({footprint.itemised(capacity)}), and "
        f"{format_bytes(candidate.budget)} is available. {advice}"
    )
