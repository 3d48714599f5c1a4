"""Checks a batch before it is launched, since kernels trust what they are given."""

import torch

from finback.core.batch import MAX_DRAFTS, Batch, Span, pages_for
from finback.core.config import Config
from finback.core.placement import Capacity
from finback.model.forward import HiddenStates
from finback.stage.kv_transfer.layout import SavedLayout


class BatchChecks:
    """What one stage accepts. Each method raises `ValueError`, and changes nothing."""

    def __init__(
        self,
        config: Config,
        capacity: Capacity,
        layout: SavedLayout,
        device: torch.device,
        *,
        takes: tuple[int, ...] | None,
    ) -> None:
        """`takes` is the shape of a token's hidden states, or None if the stage embeds."""
        self._config = config
        self._capacity = capacity
        self._layout = layout
        self._device = device
        self._takes = takes

    def batch(self, batch: Batch, num_tokens: int) -> None:
        if not 0 < num_tokens <= self._capacity.chunk:
            raise ValueError(f"a step takes 1 to {self._capacity.chunk} tokens, not {num_tokens}")
        if len({span.slot for span in batch}) < len(batch):
            raise ValueError("two spans of a batch share a slot")
        for span in batch:
            self.kv_transfers(span)
            self._span(span)

    def hidden(self, hidden: HiddenStates | None, num_tokens: int) -> None:
        if (hidden is None) != (self._takes is None):
            raise ValueError("a stage takes hidden states exactly when it has no embedding")
        if hidden and hidden.values.device != self._device:
            raise ValueError(f"hidden states on {hidden.values.device} came to {self._device}")
        if hidden and self._takes and hidden.values.shape != (num_tokens, *self._takes):
            raise ValueError(
                f"hidden states of shape {list(hidden.values.shape)} do not fit the batch"
            )

    def kv_transfers(self, span: Span) -> None:
        """Check a span's slot, and what it saves and restores."""
        if not 0 <= span.slot < self._capacity.slots:
            raise ValueError(f"there is no slot {span.slot}")
        self._layout.check(span, self._capacity.pages)

    def _span(self, span: Span) -> None:
        if not 0 <= span.start < span.end <= self._capacity.ctx:
            raise ValueError(f"slot {span.slot}'s span is empty or outside the context")
        if len(span.pages) < pages_for(span.end):
            raise ValueError(f"slot {span.slot}'s span runs past its pages")
        if (span.logits_edit or span.late_edit) and not span.sampling:
            raise ValueError(f"slot {span.slot}'s span edits the logits of no sample")
        if (span.drafts or span.propose) and not span.sampling:
            raise ValueError(f"slot {span.slot}'s span speculates without sampling")
        if not 0 <= span.drafts <= min(MAX_DRAFTS, len(span.tokens) - 1):
            raise ValueError(f"slot {span.slot}'s span cannot have {span.drafts} drafts")
        if span.runs_ahead and len(span.tokens) != span.num_samples:
            raise ValueError(f"slot {span.slot}'s span runs ahead, and is not a decode")
        if span.rewinds and (span.saves or not span.runs_ahead):
            raise ValueError(f"slot {span.slot}'s span cannot rewind")
        if span.skips_decoder and (
            span.sampling or span.saves or span.scoring or span.wants_logits
        ):
            raise ValueError(f"slot {span.slot}'s span needs the decoder that it skips")
        if min(span.known_tokens, default=0) < 0:
            raise ValueError(f"slot {span.slot}'s span has a placeholder that nothing fills in")
        targets = span.scoring.targets if span.scoring else ()
        if len(targets) > len(span.tokens):
            raise ValueError(f"slot {span.slot}'s span scores more tokens than it has")
        if max((*span.tokens, *targets)) >= self._config.vocab:
            raise ValueError(f"slot {span.slot}'s span has a token outside the vocabulary")
