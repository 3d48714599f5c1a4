"""The caller's end of a request: its tokens as they come, then why it ended.

The engine's thread is the only writer. There is one reader, which may be a thread or a task.
"""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Literal, Self

from finback.core.errors import EngineError
from finback.core.sampling import Token

FinishReason = Literal["stop", "length", "cancelled"]

FORKED = (
    "This process was forked from the one that loaded the model, and has none of its threads. "
    "Start processes with the 'spawn' method, and load a model in each."
)


class Generation:
    """A submitted request, whose tokens are read with `for` or `async for`.

    Leaving a `with` block cancels the request.

        with model.submit(prompt, max_tokens=64) as generation:
            ids = [token.id for token in generation]
        generation.finish_reason

    The end-of-sequence or stop token that ends a request is counted but not yielded. If the request
    fails, iteration raises `EngineError` after the tokens that came before the failure.
    """

    def __init__(self, prompt_tokens: int, on_cancel: Callable[[Generation], None]) -> None:
        self.prompt_tokens = prompt_tokens
        self.finish_reason: FinishReason | None = None  # set when iteration ends
        self.submitted_at = time.perf_counter()
        self.sampled_at: list[float] = []  # `perf_counter` when the engine got each token
        # With `prompt_logprobs`, this scores each prompt token after the first. It is complete by
        # the time of the first sampled token.
        self.prompt_scores: list[Token] = []
        # What the prefix cache had. These are valid once the first token or the ending has come.
        self.cached_tokens = 0  # prompt tokens that needed no prefill
        self.departure: int | None = None  # where the prompt left the closest cached sequence
        self.cached_instead: tuple[int, ...] = ()  # that sequence's first tokens from there
        self._on_cancel = on_cancel
        self._pid = os.getpid()
        self._events: SimpleQueue[Token | FinishReason | EngineError] = SimpleQueue()
        self._wake: Callable[[], object] | None = None
        self._error: EngineError | None = None

    @property
    def completion_tokens(self) -> int:
        """The number of tokens sampled so far, which may be more than have been read."""
        return len(self.sampled_at)

    def cancel(self) -> None:
        """Stop the work, queued or running, without waiting. Safe at any time, from anywhere."""
        if os.getpid() == self._pid:
            self._on_cancel(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Token:
        if token := self._take():
            return token
        raise StopIteration

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Token:
        """Wait for the next token. Cancelling the wait, as a timeout does, loses no token."""
        await self.ready()
        if token := self._take():
            return token
        raise StopAsyncIteration

    async def ready(self) -> None:
        """Wait until the next token or the ending has come, so that `next` does not block."""
        self._refuse_fork()
        while not self._ended and self._events.empty():
            arrived = asyncio.Event()
            self._wake = partial(asyncio.get_running_loop().call_soon_threadsafe, arrived.set)
            try:
                if self._events.empty():  # an event put before `_wake` was set woke nobody
                    await arrived.wait()
            finally:
                self._wake = None

    def put(self, event: Token | FinishReason | EngineError) -> None:
        """Pass an event to the reader. The engine puts any number of tokens, then one ending."""
        self._events.put(event)
        if wake := self._wake:
            with suppress(RuntimeError):  # the reader's event loop has closed
                wake()

    @property
    def _ended(self) -> bool:
        return self.finish_reason is not None or self._error is not None

    def _refuse_fork(self) -> None:
        if not self._ended and os.getpid() != self._pid:
            raise EngineError(FORKED)

    def _take(self) -> Token | None:
        self._refuse_fork()
        if not self._ended:
            event = self._events.get()
            if isinstance(event, Token):
                return event
            if isinstance(event, EngineError):
                self._error = event
            else:
                self.finish_reason = event
        if self._error is not None:
            raise self._error
        return None
