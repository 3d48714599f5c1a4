"""The engine's front: checks each request on the caller's thread and hands it to the step loop."""

from __future__ import annotations

import operator
import weakref
from array import array
from collections.abc import Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, SupportsIndex

import numpy as np

from finback.core.batch import pages_for
from finback.core.errors import ContextLengthError, RequestError
from finback.core.placement import Capacity
from finback.core.sampling import MAX_LOGPROBS, Sampling, whole_number
from finback.engine.cache.handle import CacheHandle
from finback.engine.cache.settings import CacheSettings
from finback.engine.cache.tree import pack, salt_digest
from finback.engine.generation import Generation
from finback.engine.logits_processor import LogitsProcessor
from finback.engine.loop import Inbox, StepLoop
from finback.engine.request import LogitsReader, Request
from finback.engine.scheduler import Scheduler
from finback.engine.sequence import Sequence
from finback.engine.speculation.draft_state import DraftState
from finback.engine.speculation.settings import Speculation
from finback.stage.interface import Stage

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Stats:
    """The engine's queue, memory use and token totals at one moment."""

    waiting: int
    slots: int
    used_slots: int  # one for each running sequence
    pages: int
    used_pages: int  # held by running sequences
    cached_pages: int  # held only by the prefix cache, which gives them up on demand
    cache_host_bytes: int
    cache_disk_bytes: int

    # Totals since the engine started
    prefilled_tokens: int
    cached_tokens: int  # prompt tokens that the prefix cache served, which needed no prefill
    sampled_tokens: int
    drafted_tokens: int  # drafts that steps verified
    accepted_tokens: int  # verified drafts that became part of an answer
    proposals: int  # runs of the model drafter
    preemptions: int
    decode_steps: int
    steps_ahead: int  # decode steps launched before the ones that they follow were read
    steps_beside_prompts: int  # decode steps launched while a prompt step was in flight


class Engine:
    """Serves token-level requests on a `Stage`, which it owns and steps on a thread of its own.

    Every method may be called from any thread. `devices` is how many steps `stage` can work on at
    once. A `blocking` stage may do a step's work in the call, so none is launched ahead. Without
    `cache` there is no prefix cache, and without `speculation` no speculative decoding.
    `decoder_lead` is the model's `Config.decoder_lead`.
    """

    def __init__(
        self,
        stage: Stage,
        capacity: Capacity,
        *,
        vocab: int,
        eos: int,
        devices: int = 1,
        blocking: bool = False,
        cache: CacheSettings | None = None,
        speculation: Speculation | None = None,
        decoder_lead: int = 0,
    ) -> None:
        if capacity.pages < pages_for(capacity.ctx):
            raise ValueError(f"the page pool cannot hold one full sequence: {capacity}")
        self.capacity = capacity
        self.vocab = vocab
        self.speculation = speculation
        self._eos = eos
        self._caches = cache is not None
        inbox = Inbox()
        try:
            self._scheduler = Scheduler(capacity, devices, cache, inbox.wake, decoder_lead)
        except BaseException:
            stage.close()
            raise
        self._stage = stage
        self._loop = StepLoop(stage, self._scheduler, inbox, blocking=blocking)
        # Stops an engine that was dropped unclosed, or is still open when Python exits.
        self._finalizer = weakref.finalize(self, self._loop.stop)

    @property
    def failure(self) -> str | None:
        """Why no request can be served now, or None. During an outage requests still queue."""
        if failure := self._loop.failure or self._stage.failure:
            return failure
        return outage.reason if (outage := self._loop.outage) else None

    @property
    def fatal(self) -> bool:
        """Whether the engine can never serve again, which an idle loop may not have learnt yet."""
        return self._loop.fatal or self._stage.failure is not None

    def stats(self) -> Stats:
        """Read the counters without stopping the engine, so they may be from adjacent steps."""
        capacity, scheduler = self.capacity, self._scheduler
        cache = scheduler.cache.stats()
        return Stats(
            waiting=scheduler.waiting,
            slots=capacity.slots,
            used_slots=capacity.slots - scheduler.free_slots,
            pages=scheduler.pool.size,
            used_pages=scheduler.pool.size - scheduler.free_pages,
            cached_pages=cache.idle_pages,
            cache_host_bytes=cache.host_bytes,
            cache_disk_bytes=cache.disk_bytes,
            prefilled_tokens=self._loop.prefilled_tokens,
            cached_tokens=cache.cached_tokens,
            sampled_tokens=self._loop.sampled_tokens,
            drafted_tokens=self._loop.drafted_tokens,
            accepted_tokens=self._loop.accepted_tokens,
            proposals=self._loop.proposals,
            preemptions=scheduler.preemptions,
            decode_steps=self._loop.decode_steps,
            steps_ahead=self._loop.steps_ahead,
            steps_beside_prompts=self._loop.steps_beside_prompts,
        )

    def submit(
        self,
        prompt: Iterable[SupportsIndex],
        sampling: Sampling,
        *,
        max_tokens: int | None = None,
        ignore_eos: bool = False,
        stop_tokens: frozenset[int] = frozenset(),
        logits_processor: LogitsProcessor | None = None,
        prompt_logprobs: int | None = None,
        priority: int = 0,
        group: Hashable | None = None,
        cache_salt: str | None = None,
    ) -> Generation:
        """Queue a request. `max_tokens` is clamped to the room that the context has left."""
        ids = self._checked(prompt)
        tokens = ids.tolist()
        ctx = self.capacity.ctx
        if len(tokens) >= ctx:
            raise ContextLengthError(len(tokens), ctx)
        limit = ctx
        if max_tokens is not None:
            limit = min(ctx, len(tokens) + _positive("max_tokens", max_tokens))
        try:
            hash(group)
        except TypeError as error:
            raise RequestError(f"group must be hashable: {error}") from None
        if cache_salt is not None and not (isinstance(cache_salt, str) and cache_salt):
            raise RequestError("cache_salt must be a string that is not empty")
        sequence = Sequence(
            tokens=tokens,
            limit=limit,
            chunk=self.capacity.chunk,
            sampling=sampling,
            priority=whole_number("priority", priority),
            group=group,
        )
        if prompt_logprobs is not None:
            sequence.scoring = whole_number("prompt_logprobs", prompt_logprobs)
            if not 0 <= sequence.scoring <= MAX_LOGPROBS:
                raise RequestError(f"prompt_logprobs must be between 0 and {MAX_LOGPROBS}")
        elif self._caches:  # a score needs every position to be run
            sequence.cache_handle = CacheHandle(tokens, pack(ids), salt_digest(cache_salt))
        if self.speculation:
            sequence.draft_state = DraftState(tokens, self.speculation)
        if logits_processor:
            logits_processor.read_prompt(ids)
            sequence.logits_edit = logits_processor.logits_edit()
            sequence.edit_follows_tokens = logits_processor.follows_tokens
        if not ignore_eos:
            stop_tokens |= {self._eos}
        return self._start(sequence, stop_tokens, logits_processor).generation

    def logits(self, prompt: Iterable[SupportsIndex], chunk: int | None = None) -> list[Tensor]:
        """Run a fresh sequence, at most `chunk` tokens a step. Returns each step's logits."""
        steps: list[Tensor] = []

        def keep(start: int, logits: Tensor) -> None:
            if start == 0:  # a preempted sequence starts over
                steps.clear()
            steps.append(logits)

        self.read_logits(prompt, chunk, keep)
        return steps

    def read_logits(
        self, prompt: Iterable[SupportsIndex], chunk: int | None, read: LogitsReader
    ) -> None:
        """Run a fresh sequence as `logits` does, but hand each step's to `read` and keep none."""
        tokens = self._checked(prompt).tolist()
        if len(tokens) > self.capacity.ctx:
            raise ContextLengthError(len(tokens), self.capacity.ctx)
        chunk = self.capacity.chunk if chunk is None else _positive("chunk", chunk)
        sequence = Sequence(tokens=tokens, limit=len(tokens), chunk=chunk, sampling=None)
        with self._start(sequence, read_logits=read).generation as generation:
            next(generation, None)  # no tokens come, so this waits for the end

    def close(self) -> None:
        """Fail the open requests, wait for the step under way and free the stage."""
        self._loop.stop()
        self._finalizer.detach()

    def _start(
        self,
        sequence: Sequence,
        stop_tokens: frozenset[int] = frozenset(),
        logits_processor: LogitsProcessor | None = None,
        read_logits: LogitsReader | None = None,
    ) -> Request:
        # Through `self._cancel`, a generation keeps its engine alive.
        generation = Generation(len(sequence.tokens), self._cancel)
        request = Request(
            sequence=sequence,
            generation=generation,
            stop_tokens=stop_tokens,
            logits_processor=logits_processor,
            read_logits=read_logits,
        )
        self._loop.submit(request)
        return request

    def _cancel(self, generation: Generation) -> None:
        self._loop.cancel(generation)

    def _checked(self, prompt: Iterable[SupportsIndex]) -> NDArray[np.uintc]:
        """Convert and check a prompt with no loop in Python, which would add to every TTFT."""
        try:
            tokens: list[Any] = prompt if isinstance(prompt, list) else list(prompt)
            if not tokens:
                raise RequestError("The prompt is empty. It needs at least one token.")
            with suppress(OverflowError):  # unsigned ids convert several times faster than signed
                ids = np.frombuffer(array("I", tokens), np.uintc)
                if ids.max() < self.vocab:
                    return ids
            unknown = next(n for n in map(operator.index, tokens) if not 0 <= n < self.vocab)
        except TypeError as error:
            raise RequestError(f"Token ids must be a flat list of integers: {error}.") from None
        raise RequestError(
            f"Token id {unknown} is not in the vocabulary, which has ids 0 to {self.vocab - 1}."
        )


def _positive(name: str, value: int) -> int:
    if (number := whole_number(name, value)) < 1:
        raise RequestError(f"{name} must be 1 or more, not {number}")
    return number
