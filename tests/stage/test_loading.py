"""What loading leaves on a GPU."""

import pytest
import torch

from finback.core.progress import no_progress
from finback.core.units import MIB
from finback.ops.triton.backend import TritonOps
from finback.stage.lane import Lane
from finback.stage.loading.weights import load_transformer
from finback.stage.memory import release_memory
from finback.weights.checkpoint import open_checkpoint
from support.stages import capacity_for, place_layers


def stranded_bytes(device):
    release_memory(device)
    return torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


@pytest.mark.gpu
def test_state_pins_no_block_that_a_large_matrix_passed_through(slice_q2):
    """The head's is 537 MiB, and no plan allows for it."""
    checkpoint, lane = open_checkpoint(slice_q2), Lane("cuda:0")
    placement = place_layers(checkpoint, "cuda:0", range(checkpoint.config.layers))
    capacity, before = capacity_for(131072, slots=8, chunk=512), stranded_bytes(lane.device)
    with lane.current():
        ops = TritonOps(checkpoint.config, lane.device)
        model = load_transformer(checkpoint, placement, capacity, ops, no_progress)
    assert stranded_bytes(lane.device) - before < 128 * MIB
    del model
