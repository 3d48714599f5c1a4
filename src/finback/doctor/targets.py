"""The model and the GPUs that `finback doctor --kernels` and `finback tune` work on."""

from collections.abc import Collection

from finback.core.errors import DeviceError
from finback.doctor import checks
from finback.doctor.card_record import Card
from finback.doctor.install import probe_toolchain, probe_torch
from finback.hardware.devices import probe
from finback.weights.checkpoint import Checkpoint, open_checkpoint
from finback.weights.hub.sketch import sketch, yet_to_pull


def shapes_of(model: str) -> Checkpoint:
    """A model's shapes and formats: from its header, or from the catalogue if it is not pulled."""
    name = yet_to_pull(model)
    return sketch(name) if name else open_checkpoint(model)


def usable_cards(named: Collection[str] = ()) -> list[tuple[Card, str]]:
    """Each GPU that can run the kernels, or each of those named, with its device."""
    toolchain, found = probe_toolchain(), {}
    if not any(each.fix for each in checks.check_toolchain(toolchain, on_gpu=True)):
        for gpu in probe(named).gpus:
            unfit = checks.check_gpu(gpu, probe_torch(), toolchain)
            if not any(each.fix for each in unfit) and (card := Card.of(gpu.device)):
                found[gpu.device] = card
    if lacking := [device for device in named if device not in found]:
        raise DeviceError(
            f"{lacking[0]} is not a GPU that can run the kernels. See `finback doctor`."
        )
    return [(found[device], device) for device in named or found]
