"""One sequence of tokens, and what may be planned for it next."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from finback.core.batch import MAX_DRAFTS, PAGE_TOKENS, LogitsEdit, page_start
from finback.core.sampling import Sampling
from finback.engine.cache.handle import CacheHandle
from finback.engine.progress import SequenceProgress
from finback.engine.speculation.draft_state import DraftState

# A sequence's decodes run one after another, so launching more ahead only wastes steps at its end.
MAX_UNREAD = 2


@dataclass(eq=False, kw_only=True)
class Sequence:
    """The scheduler's record of one request: its tokens, its progress, its slot and its pages."""

    tokens: list[int]  # the prompt, then each sampled token once it is read
    limit: int  # the length at which it is complete
    chunk: int  # the most tokens in one span
    sampling: Sampling | None  # None asks for the prompt's logits instead of new tokens
    priority: int = 0  # lower is served first
    group: Hashable | None = None  # shared by the sequences of one request; None is a group of one
    logits_edit: LogitsEdit | None = None  # applies to the sample that follows `tokens`
    edit_follows_tokens: bool = False  # each token may change the logits edit
    scoring: int | None = None  # alternatives to report for each prompt token; None once scored
    cache_handle: CacheHandle | None = None  # None keeps it out of the prefix cache
    draft_state: DraftState | None = None  # None never drafts

    solitary: bool = False  # it may be what kills a worker, so its steps hold nobody else
    overdue: bool = False  # so many have passed it in the queue that it outranks every priority

    progress: SequenceProgress = field(default_factory=SequenceProgress)
    last_step: int = 0  # the number of the last decode step that it was in
    slot: int | None = None
    pages: tuple[int, ...] = ()  # replaced only when it grows: stages skip an unchanged tuple

    @property
    def group_key(self) -> Hashable:
        """The key of the sequence's group, whose members count as one when slots are shared."""
        return self if self.group is None else self.group

    @property
    def precedence(self) -> tuple[bool, int]:
        """The sequence's claim to be served. The lowest is the strongest."""
        return not self.overdue, self.priority

    @property
    def length(self) -> int:
        """The number of tokens once the steps in flight are read, if they accept every draft."""
        return len(self.tokens) + self.progress.unread_tokens

    @property
    def backlog(self) -> int:
        """The number of prompt tokens that no launched step covers."""
        return 0 if self.progress.decoding else len(self.tokens) - self.progress.prefilled

    @property
    def tokens_awaited(self) -> int:
        """The number of tokens to run before this sequence, or one that waits for it, is served."""
        awaited = self.cache_handle.tokens_awaited if self.cache_handle else None
        return awaited or self.backlog

    @property
    def needs_page(self) -> bool:
        """Whether the sequence's next decode is certain to lie beyond its pages."""
        beyond = len(self.pages) * PAGE_TOKENS < self.length < self.limit
        return beyond and self.progress.decoding and not self.progress.verifying

    @property
    def can_decode(self) -> bool:
        """Whether the sequence has a token left to sample, a page for it, and room in flight."""
        room = len(self.progress.unread) < MAX_UNREAD and self.length < self.limit
        return room and self.progress.decoding and not self.needs_page

    @property
    def must_be_read(self) -> bool:
        """Whether the verification in flight must be read before the next decode is planned.

        The host drops accepted drafts after a change of the logits edit, and the device cannot know
        that. Saves are planned at the host's positions, so neither span may reach a page boundary.
        Near one, waiting for the read costs less than going on with fewer drafts.
        """
        if not self.progress.verifying:
            return False
        return self.edit_follows_tokens or self._room_in_page < self.progress.unread[-1].drafts

    @property
    def max_drafts(self) -> int:
        """The most drafts that the sequence's next span may verify."""
        count = min(MAX_DRAFTS, self.limit - self.length - 1)
        return min(count, self._room_in_page) if self.progress.verifying else count

    @property
    def _room_in_page(self) -> int:
        """The drafts with which the next span ends short of the unread one's next page boundary."""
        return page_start(len(self.tokens) - 1) + PAGE_TOKENS - 1 - self.length

    def accept(self, token: int) -> None:
        """Append a sampled token that has been read from a step's result."""
        self.scoring = None
        self.tokens.append(token)
