"""What a drafter adds to the stage that holds the head. Imports no torch."""

from finback.core.batch import MAX_DRAFTS, MAX_PROPOSING
from finback.core.placement import WHOLE, Capacity, Shard
from finback.weights.checkpoint import Checkpoint
from finback.weights.drafters.schema import Design
from finback.weights.shards import shard_tensor
from finback.weights.tensors import TensorInfo

MTP_DRAFTS = 3  # each costs a pass of its own, and the block is trained only for the first
MAX_LIVE_HIDDEN = 8  # more tensors of hidden states than a block and the head keep alive at once


def proposed_drafts(design: Design) -> int:
    """How many tokens a drafter of this design drafts at a time."""
    return MTP_DRAFTS if design.kind == "mtp" else min(design.block_size, MAX_DRAFTS)


def tensors_read(
    checkpoint: Checkpoint, *, embedding: bool, shard: Shard = WHOLE
) -> list[TensorInfo]:
    """The tensors that the drafter loads, with a copy of the `embedding` if its stage has none."""
    if checkpoint.drafter is None:
        return []
    copy = checkpoint.require(range(0), embedding=not embedding, head=False)
    drafter = checkpoint.drafter
    return [*(shard_tensor(drafter.checkpoint, tensor, shard) for tensor in drafter.held), *copy]


def tap_bytes(checkpoint: Checkpoint, capacity: Capacity) -> int:
    """The size of the largest step's taps, and of the tensor that joins them.

    torch allocates both, so an expert cache cannot lend them. The rest of `observe` reuses the
    step's scratch.
    """
    taps = len(checkpoint.drafter.design.taps) if checkpoint.drafter else 0
    return 2 * 4 * capacity.chunk * taps * checkpoint.config.hidden_size


def drafting_bytes(checkpoint: Checkpoint, capacity: Capacity) -> int:
    """An upper estimate of the scratch for drafting, captured or not."""
    if checkpoint.drafter is None:
        return 0
    config = checkpoint.config
    num_tokens = min(capacity.slots, MAX_PROPOSING) * max(checkpoint.drafter.design.block_size, 1)
    hidden = MAX_LIVE_HIDDEN * config.hc_mult * config.hidden_size
    return 4 * num_tokens * (3 * config.vocab + hidden + 3 * config.heads * config.head_dim)
