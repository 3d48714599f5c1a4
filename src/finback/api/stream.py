"""Turns a generation's tokens into text or deltas, for a thread or for a task.

One generator serves both kinds of reader. It yields None before each token that it takes, which is
where a task waits for that token without blocking its event loop.
"""

import asyncio
import inspect
import weakref
from collections.abc import Generator
from typing import Generic, Literal, Self, TypeVar

from finback.chat.decoding import TextDecoder
from finback.chat.parser import ReplyParser
from finback.chat.reply import Delta, ReplyEnd
from finback.engine.generation import Generation

Item = TypeVar("Item")
StreamEnd = ReplyEnd | Literal["cancelled"]


class Stream(Generic[Item]):
    """A streamed answer, whose text or deltas are read with `for` or `async for`.

    Closing it, dropping it, or cancelling the task that waits for it stops the work.
    """

    def __init__(
        self, generation: Generation, pieces: Generator[Item | None, None, StreamEnd]
    ) -> None:
        self.generation = generation  # has the token counts and times
        self.finish_reason: StreamEnd | None = None  # set when iteration ends
        self._items = pieces  # The keyword keeps the name that 0.1 gave it.
        # A generator that was never started runs no cleanup of its own.
        weakref.finalize(self, generation.cancel).atexit = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Item:
        item = None
        while item is None:
            item = self._advance()
        return item

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Item:
        try:
            while (item := self._advance()) is None:
                await self.generation.ready()
        except StopIteration:
            raise StopAsyncIteration from None
        except asyncio.CancelledError:
            self.finish_reason = "cancelled"
            self.close()
            raise
        return item

    def close(self) -> None:
        self.generation.cancel()
        if inspect.getgeneratorstate(self._items) != inspect.GEN_CLOSED:
            self.finish_reason = self.finish_reason or "cancelled"
        self._items.close()

    async def aclose(self) -> None:
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    def _advance(self) -> Item | None:
        try:
            return next(self._items)
        except StopIteration as end:
            self.finish_reason = self.finish_reason or end.value
            raise


def text_deltas(
    generation: Generation, decoder: TextDecoder
) -> Generator[str | None, None, StreamEnd]:
    with generation:
        yield None
        for token in generation:
            if text := decoder.push(token.id):
                yield text
            if decoder.stopped:
                break
            yield None
    if text := decoder.finish():
        yield text
    if decoder.stopped:
        return "stop"
    assert generation.finish_reason is not None
    return generation.finish_reason


def reply_deltas(
    generation: Generation, parser: ReplyParser
) -> Generator[Delta | None, None, StreamEnd]:
    with generation:
        yield None
        for token in generation:
            yield from parser.push(token.id)
            if parser.stopped:
                break
            yield None
    yield from parser.finish(cut_off=generation.finish_reason != "stop")
    if generation.finish_reason == "cancelled":
        return "cancelled"
    assert parser.finish_reason is not None
    return parser.finish_reason
