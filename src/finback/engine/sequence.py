"""One sequence of tokens, and how far the steps that have been planned take it."""

from collections.abc import Hashable
from dataclasses import dataclass

from finback.core.batch import MAX_DRAFTS, LogitsEdit
from finback.core.sampling import Sampling
from finback.engine.cache.handle import CacheHandle
from finback.engine.speculation.draft_state import DraftState

# A sequence's decodes run one after another, so launching more ahead only wastes steps at its end.
MAX_UNREAD = 2


@dataclass(eq=False, kw_only=True)
class Sequence:
    """The scheduler's record of one request: its tokens, its progress, its slot and its pages.

    Steps are launched before earlier ones are read, so the counters run ahead of `tokens`.
    """

    tokens: list[int]  # the prompt, then each sampled token once it is read
    limit: int  # the length at which it is complete
    chunk: int  # the most tokens in one span
    sampling: Sampling | None  # None asks for the prompt's logits instead of new tokens
    priority: int = 0  # lower is served first
    group: Hashable | None = None  # shared by the sequences of one request; None is a group of one
    logits_edit: LogitsEdit | None = None  # applies to the next sample
    max_unread: int = MAX_UNREAD  # 1 if the logits edit depends on the last token
    scoring: int | None = None  # alternatives to report for each prompt token; None once scored
    cache_handle: CacheHandle | None = None  # None keeps it out of the prefix cache
    draft_state: DraftState | None = None  # None never drafts

    solitary: bool = False  # it may be what kills a worker, so its steps hold nobody else

    unread: int = 0  # tokens that launched steps will sample for certain
    num_computed: int = 0  # positions that launched steps cover, without unverified drafts
    verifying: bool = False  # its step in flight has drafts, so its length is not known
    proposing: bool = False  # its latest step asked the model drafter for drafts
    last_step: int = 0  # the number of the last step that it was in
    slot: int | None = None
    pages: tuple[int, ...] = ()  # replaced only when it grows: stages skip an unchanged tuple

    @property
    def length(self) -> int:
        """The number of tokens, with those that steps in flight will sample."""
        return len(self.tokens) + self.unread

    @property
    def backlog(self) -> int:
        """The number of tokens that no launched step covers. It is 1 for a decode."""
        return self.length - self.num_computed

    @property
    def tokens_awaited(self) -> int:
        """The number of tokens to run before this sequence, or one that waits for it, is served."""
        awaited = self.cache_handle.tokens_awaited if self.cache_handle else None
        return awaited or self.backlog

    @property
    def max_drafts(self) -> int:
        """The most drafts that the next step may verify without sampling past `limit`."""
        return min(MAX_DRAFTS, self.limit - self.length - 1)

    def accept(self, token: int) -> None:
        """Append a sampled token that has been read from a step's result."""
        self.scoring = None
        self.tokens.append(token)
        if self.unread:
            self.unread -= 1
        else:  # it follows an accepted draft, which its step has already computed
            self.num_computed += 1
        self.verifying = False
