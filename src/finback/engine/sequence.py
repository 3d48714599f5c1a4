"""One sequence of tokens, and how far the steps that have been planned take it."""

from dataclasses import dataclass

from finback.core.batch import MAX_DRAFTS, LogitsEdit
from finback.core.sampling import Sampling
from finback.engine.cache.handle import CacheHandle
from finback.engine.speculation.draft_state import DraftState

MAX_UNREAD = 2  # a sequence's decodes cannot overlap, so any more would only be wasted at its end


@dataclass(eq=False, kw_only=True)
class Sequence:
    tokens: list[int]  # the prompt, then each sampled token once it is read
    limit: int  # the length at which it is complete
    chunk: int  # most tokens in one span
    sampling: Sampling | None  # None asks for the prompt's logits instead of new tokens
    logits_edit: LogitsEdit | None = None  # of its next draw
    max_unread: int = MAX_UNREAD  # 1 if its steering depends on its last token
    scoring: int | None = None  # alternatives for each prompt token, until all are scored
    cache_handle: CacheHandle | None = None  # None keeps it out of the prefix cache
    draft_state: DraftState | None = None  # None never drafts

    solitary: bool = False  # it may be what kills a worker, so its steps hold nobody else

    unread: int = 0  # tokens that launched steps will sample for certain
    num_computed: int = 0  # positions that launched steps cover, drafts apart
    verifying: bool = False  # its step in flight has drafts, so its length is not known
    proposing: bool = False  # its latest step asked the model drafter for drafts
    last_step: int = 0  # the number of the last step that it was in
    slot: int | None = None
    pages: tuple[int, ...] = ()  # replaced only when it grows: stages skip an unchanged tuple

    @property
    def length(self) -> int:
        return len(self.tokens) + self.unread

    @property
    def backlog(self) -> int:
        return self.length - self.num_computed

    @property
    def tokens_awaited(self) -> int:
        """The tokens that it must run before it, or a sequence that waits for it, is served."""
        awaited = self.cache_handle.tokens_awaited if self.cache_handle else None
        return awaited or self.backlog

    @property
    def max_drafts(self) -> int:
        """In its next step, whose last draw must still be within the limit."""
        return min(MAX_DRAFTS, self.limit - self.length - 1)

    def accept(self, token: int) -> None:
        self.scoring = None
        self.tokens.append(token)
        if self.unread:
            self.unread -= 1
        else:  # it follows an accepted draft, which has been fed
            self.num_computed += 1
        self.verifying = False
