"""What the prefix cache remembers about each sequence."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field

from finback.core.batch import page_start
from finback.core.saved_kv import Restore
from finback.engine.cache.tree import TOKEN, Divergence, Segment, common_length, pack


@dataclass(eq=False, kw_only=True)
class Tenancy:
    """The prefix cache's record of one stay of a sequence in a slot.

    It lasts from admission until the sequence has left the slot and its last save has been
    committed. A preempted sequence gets a new one when it is admitted again.
    """

    stamp: int  # the ranking's clock at admission
    base: Segment  # the segment that the sequence resumed from
    next_parent: Segment  # of its next save
    latest: Segment  # its newest committed segment, or `base`
    num_computed: int  # the end of its last planned span
    save_at: set[int]  # positions, besides the regular ones
    exact_from: int = 0  # no snapshot can be taken before this, since spans skipped the decoder
    running: bool = True  # it still has its slot
    awaited: set[int] = field(default_factory=set)  # positions that others wait for it to reach
    pending: deque[Segment] = field(default_factory=deque)  # saves of steps in flight
    restore: Restore | None = None  # handed to its first span
    # The segments that `restore` brings into the pool, each with the pages that it will fill.
    arriving: dict[Segment, tuple[int, ...]] = field(default_factory=dict)

    def will_save(self, position: int) -> bool:
        """Whether the sequence will save a snapshot at `position`, once that is in `save_at`."""
        ahead = position > self.num_computed and position >= self.exact_from
        return self.running and not self.next_parent.dropped and ahead


class CacheHandle:
    """A sequence's identity in the prefix cache, which outlasts preemptions.

    `tokens` is the sequence's own list, which grows, and `packed` is what `pack` makes of it.
    `salt` is the `salt_digest` of its request.
    """

    def __init__(self, tokens: list[int], packed: bytes, salt: str) -> None:
        self.salt = salt
        self.tokens = tokens
        self.prompt_tokens = len(tokens)
        self.tenancy: Tenancy | None = None  # the latest
        self.shared: dict[CacheHandle, int] = {}  # results of `shared_prefix`, while it waits
        # The sequence that this one last waited for, and the position that it has to reach.
        self.waits_for: tuple[Tenancy, int] | None = None
        # The first admission sets these two, so that resuming after a preemption is not a hit.
        self.cached_tokens = 0
        self.divergence: Divergence | None = None
        self._packed = bytearray(packed)

    @property
    def packed(self) -> bytearray:
        """The sequence's tokens so far, as bytes that compare quickly."""
        self._packed += pack(self.tokens[len(self._packed) // TOKEN.itemsize :])
        return self._packed

    @property
    def tokens_awaited(self) -> int | None:
        """The number of tokens to run before a sequence that waits for this one can start.

        It is None if no sequence waits for this one.
        """
        if self.tenancy is None:
            return None
        computed = self.tenancy.num_computed
        ahead = [end - computed for end in self.tenancy.awaited if end > computed]
        return min(ahead, default=None)

    def shared_prefix(self, other: CacheHandle) -> int:
        """The furthest page boundary at which this sequence could resume from `other`'s pages."""
        if other.salt != self.salt:
            return 0
        if other not in self.shared:
            common = common_length(self.packed, other.packed)
            self.shared[other] = page_start(min(common, len(self.tokens) - 1))
        return self.shared[other]
