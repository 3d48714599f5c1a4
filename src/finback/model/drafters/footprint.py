"""What a drafter adds to the stage that holds the head. Imports no torch."""

from finback.core.batch import MAX_DRAFTS, MAX_PROPOSING
from finback.core.placement import Capacity
from finback.weights.checkpoint import Checkpoint
from finback.weights.drafters.schema import Design
from finback.weights.tensors import TensorInfo

MTP_DRAFTS = 3  # each costs a pass of its own, and the block is trained only for the first
STREAM_COPIES = 8  # more than a block and the head keep alive at once


def proposed_drafts(design: Design) -> int:
    """How many it makes at a time."""
    return MTP_DRAFTS if design.kind == "mtp" else min(design.block_size, MAX_DRAFTS)


def tensors_read(checkpoint: Checkpoint, *, embedding: bool) -> list[TensorInfo]:
    """All that it reads. A stage without the `embedding` loads a copy for it."""
    if checkpoint.drafter is None:
        return []
    copy = checkpoint.require(range(0), embedding=not embedding, head=False)
    return [*checkpoint.drafter.held, *copy]


def tap_bytes(checkpoint: Checkpoint, capacity: Capacity) -> int:
    """What the largest step keeps for it. All else that it observes with is free by then."""
    taps = len(checkpoint.drafter.design.taps) if checkpoint.drafter else 0
    return 4 * capacity.chunk * taps * checkpoint.config.hidden_size


def drafting_bytes(checkpoint: Checkpoint, capacity: Capacity) -> int:
    """An upper estimate of the scratch for drafting, captured or not."""
    if checkpoint.drafter is None:
        return 0
    config = checkpoint.config
    rows = min(capacity.slots, MAX_PROPOSING) * max(checkpoint.drafter.design.block_size, 1)
    hidden = STREAM_COPIES * config.hc_mult * config.hidden_size
    return 4 * rows * (3 * config.vocab + hidden + 3 * config.heads * config.head_dim)
