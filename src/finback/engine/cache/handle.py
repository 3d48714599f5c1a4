"""One sequence's dealings with the prefix cache."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field

from finback.core.batch import PAGE_TOKENS
from finback.core.saved_kv import Restore
from finback.engine.cache.tree import TOKEN, Divergence, Entry, common_length, pack


@dataclass(eq=False, kw_only=True)
class Residency:
    """From a sequence's admission until it has left its slot and its last save has been read."""

    stamp: int
    base: Entry  # that it resumed from
    anchor: Entry  # where its next save starts
    latest: Entry  # its newest that has been read
    num_computed: int
    marks: set[int]  # where it saves, besides the regular places
    running: bool = True
    awaited: set[int] = field(default_factory=set)  # positions that others wait for it to reach
    pending: deque[Entry] = field(default_factory=deque)  # saves of steps in flight
    restore: Restore | None = None  # until its first span
    arriving: dict[Entry, tuple[int, ...]] = field(default_factory=dict)  # in pages of `restore`

    def will_save(self, position: int) -> bool:
        """If it is marked."""
        return self.running and not self.anchor.dropped and position > self.num_computed


class CacheHandle:
    """`tokens` is the sequence's own list, which grows."""

    def __init__(self, tokens: list[int]) -> None:
        self.tokens = tokens
        self.prompt_tokens = len(tokens)
        self.residency: Residency | None = None  # the latest
        self.shared: dict[CacheHandle, int] = {}  # remembers `shared_prefix` while it waits
        self.leader: tuple[Residency, int] | None = None  # whom it last waited for, to reach where
        # As its first admission found them.
        self.cached_tokens = 0
        self.divergence: Divergence | None = None
        self._packed = bytearray(pack(tokens))

    @property
    def packed(self) -> bytearray:
        self._packed += pack(self.tokens[len(self._packed) // TOKEN.itemsize :])
        return self._packed

    @property
    def tokens_awaited(self) -> int | None:
        """The tokens that it must run before a sequence that waits for it can start."""
        residency = self.residency
        ahead = (
            [
                end - residency.num_computed
                for end in residency.awaited
                if end > residency.num_computed
            ]
            if residency
            else []
        )
        return min(ahead, default=None)

    def shared_prefix(self, other: CacheHandle) -> int:
        """The furthest position at which it could resume from the state of `other`."""
        if other not in self.shared:
            common = common_length(self.packed, other.packed)
            self.shared[other] = page_start(min(common, len(self.tokens) - 1))
        return self.shared[other]


def page_start(position: int) -> int:
    return position - position % PAGE_TOKENS
