"""The comparison of a hybrid stage with a resident one, on stages that only pretend to offload."""

from dataclasses import replace

import pytest
import torch

from finback.core.errors import DeviceMemoryError, PinningError
from finback.core.placement import KernelChoice
from finback.core.progress import no_progress
from finback.doctor import offload_check
from finback.stage.local import LocalStage
from finback.weights.synth import PRESETS


def test_only_the_offload_that_changes_a_bit_is_reported(monkeypatch):
    def resident(checkpoint, placement, capacity, progress):
        plain = replace(placement, backend="reference", cold_experts=0, host_embedding=False)
        plain = replace(plain, cpu_assists=False)
        return LocalStage(checkpoint, plain, capacity, roundings=not placement.cpu_assists)

    monkeypatch.setattr(offload_check, "LocalStage", resident)
    monkeypatch.setattr(offload_check, "PRESET", replace(PRESETS["mini"], layers=1))
    monkeypatch.setattr(offload_check, "STEP_SIZES", (2, 1))
    faults = dict(offload_check.offload_faults("cpu", KernelChoice(), "on", no_progress))
    assert faults == {"gpu": None, "cpu": "a step of 2 tokens gives other results"}


@pytest.mark.parametrize(
    ("error", "raised", "cause"),
    [
        (DeviceMemoryError, DeviceMemoryError, "Another program may be using it"),
        (torch.OutOfMemoryError, DeviceMemoryError, "Another program may be using it"),
        (PinningError, PinningError, "out of memory"),
    ],
)
def test_memory_that_another_program_holds_is_no_fault_of_offload(
    monkeypatch, error, raised, cause
):
    def hidden_states(checkpoint, placement, progress):
        if placement.hybrid:
            raise error("CUDA out of memory.")
        return []

    monkeypatch.setattr(offload_check, "_hidden_states", hidden_states)
    monkeypatch.setattr(offload_check, "PRESET", replace(PRESETS["mini"], layers=1))
    with pytest.raises(raised, match=cause):
        next(offload_check.offload_faults("cpu", KernelChoice(), "on", no_progress))
