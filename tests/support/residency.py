"""The records of an offloaded layer, for tests of the kernels that keep them."""

import torch

from finback.ops import doorbell
from finback.ops.triton.doorbell import Doorbell
from finback.ops.triton.handover import Handover
from finback.ops.triton.host_slots import Reads
from finback.ops.triton.residency import Costs, Residency

EXPERTS = 12


def residency_on(device, experts, hot=0, costs=None):
    """The first experts are hot, and each has the host slot of its own number."""

    def integers(values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype, device=device)

    return Residency(
        hot_slot=integers([*range(hot), *[-1] * (experts - hot)]),
        host_slot=integers(range(experts)),
        heat=integers([0] * experts, torch.float32),
        recent=integers([0] * experts, torch.float32),
        uses=integers([0] * experts, torch.int64),
        lookups=integers([0] * 4, torch.int64),
        on_cpu=integers([-1] * experts),
        cpu_seconds=integers([0], torch.float32),
        costs=integers(costs or Costs(), torch.float32),
        slots=integers([[-1] * (experts + 1)] * experts),
        moves=integers([0] * (1 + 2 * experts)),
        prefetch=integers([0, -1, 0, -1]),
        accuracy=integers([1], torch.float32),
        vacant=integers([-1] * experts),
    )


def _pinned(device, *shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")


def _doorbell(device):
    return Doorbell.over(_pinned(device, doorbell.WORDS, dtype=torch.int64), device)


def reads_on(device, experts, most):
    tables = (torch.zeros(experts, dtype=torch.int32, device=device) for _ in range(2))
    return Reads(_doorbell(device), _pinned(device, most, 2, dtype=torch.int32), *tables)


def handover_on(device, num_tokens, used, width):
    return Handover(
        _doorbell(device),
        _pinned(device, num_tokens, width),
        _pinned(device, num_tokens, used, dtype=torch.int32),
        _pinned(device, num_tokens, used),
        _pinned(device, num_tokens, used, width),
    )


def fresh_residency(twins, hot, costs=None):
    return residency_on(twins.device, EXPERTS, hot, costs)


def integers(twins, values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=twins.device)


def moves_of(moves):
    """Each expert's slot, from a count and that many pairs."""
    count, *pairs = moves.tolist()
    return dict(zip(pairs[: 2 * count : 2], pairs[1 : 2 * count : 2], strict=True))


def plain_fetch(launch, sources, spares, members, in_slots, moves, only):
    """The fetch kernel in plain torch, for experts whose slots keep the file's layout."""
    for expert, slot in list(moves_of(moves).items())[only.start : only.stop]:
        if (member := int(members[expert])) != -1 and slot >= 0:
            stored, row = (
                (sources, member) if member >= 0 else (spares, doorbell.FIRST_SPARE - member)
            )
            matrices = in_slots.gate, in_slots.up, in_slots.down
            for rows, matrix in zip(stored, matrices, strict=True):
                matrix.data[slot] = rows[row]
