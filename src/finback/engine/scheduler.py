"""The scheduler: continuous batching with chunked prefill, in plain integers and no tensors.

Continuous batching: every step is planned afresh, so a sequence joins the batch as soon as it has
a slot and KV cache pages (`admission.py`), and leaves it when it ends.

There are two kinds of step. A *prompt step* holds chunks of prompts (`prefill.py`) and runs in the
background. A *decode step* holds decodes and verifications, and may overtake prompt steps. So a
sequence decodes only once its last prompt step has been read.

A decode is planned before the one before it is read (see `loop.py`), and leaves to the stage what
is not known yet: its first token, its start after a verification, and its logits edit.

In a pipeline-parallel placement, a decode must leave the last device before its successor can
enter the first. So the decoding sequences form one micro-batch for each device, and each device
works on another. A prompt's chunks do not wait for each other.
"""

import math
from collections.abc import Callable, Iterable
from concurrent.futures import Future

from finback.core.batch import LAST_SAMPLED, PAGE_TOKENS, Scoring, Span
from finback.core.placement import Capacity, Placement
from finback.engine.admission import SlotAdmission
from finback.engine.cache.prefix import PrefixCache
from finback.engine.cache.settings import CacheSettings
from finback.engine.decoder_skip import DecoderSkip
from finback.engine.pages import PagePool
from finback.engine.prefill import PromptLine
from finback.engine.sequence import Sequence
from finback.engine.speculation.controller import DraftController, DraftPlan

StepPlan = dict[Sequence, Span]
"""The spans of one step, which must be launched. It is empty if there is nothing to launch yet."""


class Scheduler:
    """Chooses the spans of each step, and owns the slots, the page pool and the prefix cache.

    Its caller repeats `update`, `plan_decodes` and `plan_prompts`, and reports each result with
    `read`. `devices` is how many steps can run at once. `on_disk_read` is called from another
    thread when a read from the disk cache has ended, after which `update` may find new work.
    """

    def __init__(
        self,
        capacity: Capacity,
        devices: int = 1,
        cache: CacheSettings | None = None,
        on_disk_read: Callable[[], None] = lambda: None,
        decoder_lead: int = 0,
    ) -> None:
        self.pool = PagePool(capacity.pages)
        # Without settings no sequence has a cache handle, so the cache only allocates pages.
        self.cache = PrefixCache(
            cache or CacheSettings(host_bytes=0), self.pool, on_disk_read, decoder_lead
        )
        self.controller = DraftController(capacity.chunk)
        self.devices = devices
        self.max_prompt_steps = capacity.prompt_steps or math.inf  # that every node has room for
        self._admission = SlotAdmission(capacity.slots, self.pool, self.cache)
        self._prompts = PromptLine(capacity.chunk)
        self._skip = DecoderSkip(decoder_lead, self.cache)
        self._chunk = capacity.chunk
        self._decode_steps = 0

    @property
    def free_slots(self) -> int:
        return len(self._admission.free_slots)

    @property
    def free_pages(self) -> int:
        """The number of pages that can be allocated, with those that the cache would give up."""
        return self.pool.available

    @property
    def waiting(self) -> int:
        return len(self._admission.waiting)

    @property
    def preemptions(self) -> int:
        return self._admission.preemptions

    @property
    def only_decodes(self) -> bool:
        """Whether all sequences are decoding, and `update` would neither admit nor preempt."""
        running = self._admission.running
        if self.waiting or not running or not all(each.progress.decoding for each in running):
            return False
        return sum(each.needs_page for each in running) <= self.pool.available

    def add(self, sequence: Sequence) -> None:
        self._admission.waiting.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Plan nothing more for a sequence. Its spans in flight must still be `read`."""
        self._admission.remove(sequence)

    def start_over(self, sequences: Iterable[Sequence]) -> None:
        """Queue all unfinished `sequences` after a loss of the KV cache, with none in flight."""
        self._admission.start_over(sequences)

    def refit(self, placement: Placement) -> None:
        """Take up a new placement's pool, devices and prefix cache, straight after `start_over`."""
        self.pool.reset(placement.capacity.pages)
        self.devices = len({stage.label for stage in placement.stages})
        self.max_prompt_steps = placement.capacity.prompt_steps or math.inf
        self.cache.set_budget(placement.cache_bytes or 0)

    def update(self) -> None:
        """Admit and preempt sequences, so that the next steps can be planned."""
        self._admission.update()

    def read(self, sequence: Sequence) -> None:
        """Note that a sequence's oldest span has been read, and that it has accepted the tokens."""
        progress = sequence.progress
        progress.read()
        # The edit is settled already if the span that has it could not be launched.
        late_edit = progress.unread[0].late_edit if progress.unread else None
        if late_edit and not late_edit.done():
            late_edit.set_result(sequence.logits_edit)
        self._admission.hand_on(sequence)

    def plan_prompts(self) -> StepPlan:
        """Plan a prompt step."""
        counts = self._prompts.divide([each for each in self._active() if each.backlog])
        spans = {each: _chunk(each, *self._skip.shape(each, n)) for each, n in counts.items()}
        return {each: self._launch(each, span) for each, span in spans.items()}

    def plan_decodes(self) -> StepPlan:
        """Plan a decode step, for the micro-batch of sequences that have waited longest."""
        decoding = [each for each in self._active() if each.progress.decoding]
        size = min(math.ceil(len(decoding) / self.devices), self._chunk)
        ready = [each for each in decoding if each.can_decode]
        due = set(sorted(ready, key=lambda each: each.last_step)[:size])
        decodes = [each for each in ready if each in due]
        # All wait together, since one that sat out every second step would run at half speed.
        if not decodes or any(each.must_be_read for each in decodes):
            return {}
        draft_plan = self.controller.plan(decodes)
        if draft_plan is None:
            return {}
        self._decode_steps += 1
        plan = {each: self._launch(each, self._decode(each, draft_plan)) for each in decodes}
        for sequence in decodes:
            sequence.last_step = self._decode_steps
            if sequence.length == sequence.limit and not sequence.progress.verifying:
                self._admission.release(sequence)
        return plan

    def _active(self) -> list[Sequence]:
        """The running sequences, oldest first. While a solitary one runs, it is the only one."""
        running = self._admission.running
        return [each for each in running if each.solitary][:1] or running

    def _launch(self, sequence: Sequence, span: Span) -> Span:
        """Count a span as launched, and return it with its restore and its saves."""
        sequence.progress.launch(span)
        return self.cache.plan(sequence.cache_handle, span) if sequence.cache_handle else span

    def _decode(self, sequence: Sequence, draft_plan: DraftPlan) -> Span:
        """Make a sequence's next decode, with the planned drafts.

        Drafts get a new page only if that leaves one for each running sequence.
        """
        assert sequence.slot is not None
        length, drafts = sequence.length, draft_plan.drafts.get(sequence, [])
        room = len(sequence.pages) * PAGE_TOKENS - length
        if room < len(drafts):
            if self.pool.available > len(self._admission.running):
                sequence.pages += self.cache.allocate(1)
            else:
                drafts = drafts[:room]
        ahead = bool(sequence.progress.unread)
        late = ahead and sequence.edit_follows_tokens
        return Span(
            slot=sequence.slot,
            start=length - 1,
            tokens=(LAST_SAMPLED if ahead else sequence.tokens[-1], *drafts),
            pages=sequence.pages,
            sampling=sequence.sampling,
            drafts=len(drafts),
            propose=sequence in draft_plan.proposing,
            logits_edit=None if late else sequence.logits_edit,
            late_edit=Future() if late else None,
            rewinds=sequence.progress.verifying,
        )


def _chunk(sequence: Sequence, count: int, skips_decoder: bool) -> Span:
    """Make the span of the next `count` tokens of a sequence's prompt."""
    assert sequence.slot is not None
    start = sequence.progress.prefilled
    end, last = start + count, count == sequence.backlog
    scoring = None
    if sequence.scoring is not None:
        scoring = Scoring(sequence.tokens[start + 1 : end + 1], sequence.scoring)
    return Span(
        slot=sequence.slot,
        start=start,
        tokens=sequence.tokens[start:end],
        pages=sequence.pages,
        sampling=sequence.sampling if last else None,
        logits_edit=sequence.logits_edit if last else None,
        scoring=scoring,
        wants_logits=sequence.sampling is None,
        skips_decoder=skips_decoder,
    )
