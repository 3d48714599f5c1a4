"""What the engine asks of a stage in one step, and what it gets back.

There is no prefill or decode flag: a decode is a span of one token, a verification is one whose
last tokens are drafts, and a batch may mix spans of any lengths.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from finback.core.sampling import Sampling, Token
from finback.core.saved_kv import Restore, SavedKV

if TYPE_CHECKING:
    from torch import Tensor

PAGE_TOKENS = 128
"""The positions that one page of compressed KV covers. Every compression ratio divides it."""

LAST_SAMPLED = -1
"""Stands in a span for the token that its slot sampled last, which may not be read yet."""

LAST_PROPOSED = -2
"""Stands for a span's nth draft when that is the nth of its slot's last proposal, still unread."""

MAX_GRAPH_TOKENS = 64
"""The largest *small* step, which replays a CUDA graph, may hold drafts and adapts hot experts."""

BATCH_INVARIANT_TOKENS = 64
"""The largest step with batch invariance: no token's bits depend on the others (invariant 5)."""

MAX_DRAFTS = 7
"""The most drafts in one span. Undoing them must stay within the rings' spare positions."""

MAX_PROPOSING = 32
"""The most spans of one batch that may ask the model drafter for drafts."""

# These keep a penalised logit finite, and far above that of a token which a mask forbids.
MIN_REPETITION_PENALTY = 0.001
MAX_REPETITION_PENALTY = 1000


def pages_for(tokens: int) -> int:
    """The number of KV cache pages that `tokens` positions need."""
    return -(-tokens // PAGE_TOKENS)


def page_start(position: int) -> int:
    """Round `position` down to a page boundary."""
    return position - position % PAGE_TOKENS


@dataclass(frozen=True)
class LogitsEdit:
    """Changes to the logits before sampling. Reported log-probabilities do not include them.

    The repetition penalty comes first, so it acts on the model's own logits.
    """

    bias: Mapping[int, float]  # added, by token id
    allowed: bytes | None = None  # bit i % 8 of byte i // 8 lets token i be sampled
    repeated: bytes | None = None  # a mask like `allowed`, of the tokens to penalise
    repetition_penalty: float = 1.0  # divides their positive logits, and multiplies the others


@dataclass(frozen=True)
class Scoring:
    """A request for the log-probabilities of known tokens, such as a prompt's."""

    targets: Sequence[int]  # the token after each of the span's first len(targets) positions
    alternatives: int


@dataclass(frozen=True, kw_only=True)
class Span:
    """Consecutive tokens of one sequence.

    A stage keeps no counters: it trusts that positions before `start` went through this slot and
    these pages. A span that starts at 0 therefore needs no cleaning of either.

    A decode or a verification may be launched before its slot's last span has been read. What is
    not known yet is then left for the stage to fill in: the first token is `LAST_SAMPLED`, drafts
    may be `LAST_PROPOSED`, and `rewinds` and `late_edit` stand for the start and the logits edit.
    """

    slot: int  # selects the windows and compressor tails; at most one span of a batch has it
    start: int
    tokens: Sequence[int]
    pages: tuple[int, ...]  # the sequence's pages from position 0 through at least `end`
    sampling: Sampling | None = None  # sample the token that follows the span
    drafts: int = 0  # so many of its last tokens are drafts: sample at their positions too
    propose: bool = False  # have the model drafter draft what follows the sampled tokens
    logits_edit: LogitsEdit | None = None  # applies to each sample
    # Takes the place of `logits_edit`. The forward pass runs meanwhile and only the sampling waits,
    # so the caller must always give it a result.
    late_edit: Future[LogitsEdit | None] | None = None
    # The slot's last span had drafts, and `start` counts them all as accepted. The stage moves this
    # span back by as many as were rejected. It cannot have saves.
    rewinds: bool = False
    scoring: Scoring | None = None
    wants_logits: bool = False  # return the logits at every position
    # V4.1's decoder needs only the compressed KV of its tokens. Whether or not a stage then skips
    # the decoder, that has no exact state until it has run on `Config.decoder_lead` more tokens.
    skips_decoder: bool = False
    restore: Restore | None = None  # saved KV cache to write before the span runs
    # The stretches (start, end) whose KV cache to return, in multiples of PAGE_TOKENS. Each ends
    # after this span's start and no later than its end, and may begin anywhere up to its own end.
    saves: tuple[tuple[int, int], ...] = ()

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def num_samples(self) -> int:
        """The number of tokens to sample: one at each of that many last positions of the span."""
        return 1 + self.drafts if self.sampling else 0

    @property
    def drafted(self) -> Sequence[int]:
        """The drafts, which are the span's last tokens."""
        return self.tokens[len(self.tokens) - self.drafts :]

    @property
    def runs_ahead(self) -> bool:
        """Whether the span depends on what its slot's last span sampled."""
        return LAST_SAMPLED in self.tokens[:1]

    @property
    def known_tokens(self) -> Sequence[int]:
        """The span's tokens without the placeholders that a stage fills in."""
        if not self.runs_ahead:
            return self.tokens
        return [token for token in self.tokens[1:] if token != LAST_PROPOSED]

    def wait_for_edit(self) -> LogitsEdit | None:
        """Return the span's logits edit, after waiting for it if it is a `late_edit`."""
        return self.late_edit.result() if self.late_edit else self.logits_edit


Batch = Sequence[Span]


def without_restores(batch: Batch) -> Batch:
    """Copy a batch without its restores, so that remembering it keeps no gigabytes alive."""
    return [replace(span, restore=None) if span.restore else span for span in batch]


@dataclass(frozen=True)
class SpanResult:
    """What a stage returns for one span of a step."""

    tokens: tuple[Token, ...] = ()  # if it asked for sampling: its accepted drafts, and one more
    logits: Tensor | None = None  # f32 [span tokens, vocab] on the CPU
    finite: bool = True  # False, with no tokens, if the logits to sample held NaN or infinity
    scores: tuple[Token, ...] = ()  # one for each target of the span's scoring
    saved: tuple[SavedKV, ...] = ()  # one for each of the span's saves
    proposal: tuple[int, ...] = ()  # drafts to follow `tokens`, if asked for and there is a drafter
