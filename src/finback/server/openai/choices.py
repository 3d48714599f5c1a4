"""What Chat Completions and Completions share: a list of choices, whole or as a stream."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any, Protocol

from fastapi import Response

from finback.server.http.admission import Ticket
from finback.server.http.delivery import (
    Document,
    EventStream,
    WholeResponse,
    data_event,
    long_data_event,
)
from finback.server.http.errors import openai_error
from finback.server.protocol.sampling import ChoiceFields


class Choice(Protocol):
    """One answer among a response's `choices`, which is read either whole or in chunks."""

    @property
    def cached_tokens(self) -> int: ...

    @property
    def completion_tokens(self) -> int: ...

    @property
    def reasoning_tokens(self) -> int: ...

    async def whole(self) -> Document: ...

    def chunks(self) -> AsyncIterator[Document]: ...


def deliver_choices(
    ticket: Ticket,
    choices: Sequence[Choice],
    fields: ChoiceFields,
    *,
    prompt_tokens: int,
    id_prefix: str,
    kind: str,
    echo: bool = False,
) -> Response:
    """Return the response that sends `choices`, whole or as one interleaved stream.

    `kind` is the `object` of the answer, or of each chunk. Choices come prompt by prompt.

    With `echo`, each choice's first chunk holds a whole prompt.
    """
    head: dict[str, Any] = {
        "id": f"{id_prefix}-{secrets.token_hex(12)}",
        "object": kind,
        "created": int(time.time()),
        "model": ticket.name,
    }
    if fields.stream_options.include_usage:
        head["usage"] = None  # until the last chunk

    def usage() -> Document:
        # A prompt counts once, and as cached only as far as none of its choices had to read it.
        cached = [choice.cached_tokens for choice in choices]
        cached_tokens = sum(
            min(cached[at : at + fields.n]) for at in range(0, len(cached), fields.n)
        )
        completion_tokens = sum(choice.completion_tokens for choice in choices)
        reasoning_tokens = sum(choice.reasoning_tokens for choice in choices)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": reasoning_tokens},
        }

    async def whole() -> Document:
        # Read side by side, since it is the reader that stops a choice at its stop string.
        ended = dict([pair async for pair in _merged([_once(choice) for choice in choices])])
        listed = [{"index": index, **ended[index]} for index in range(len(choices))]
        return {**head, "choices": listed, "usage": usage(), "timings": ticket.timings()}

    async def events() -> AsyncIterator[str]:
        echoed = set()
        unfinished = len(choices)
        async for index, chunk in _merged([choice.chunks() for choice in choices]):
            document = {**head, "choices": [{"index": index, **chunk}]}
            if chunk["finish_reason"] is not None:
                unfinished -= 1
            if not unfinished and not fields.stream_options.include_usage:
                document["timings"] = ticket.timings()
            if echo and index not in echoed:
                echoed.add(index)
                yield await long_data_event(document)
            else:
                yield data_event(document)
        if fields.stream_options.include_usage:
            yield data_event({**head, "choices": [], "usage": usage(), "timings": ticket.timings()})
        yield "data: [DONE]\n\n"

    if not fields.stream:
        return WholeResponse(whole)
    return EventStream(
        events(),
        keep_alive=lambda: ": keep-alive\n\n",  # the SDK would take an event for a chunk
        failure=lambda error: data_event(openai_error(error)),
    )


async def _once(choice: Choice) -> AsyncIterator[Document]:
    yield await choice.whole()


async def _merged(
    sources: Sequence[AsyncIterator[Document]],
) -> AsyncIterator[tuple[int, Document]]:
    """Yield each source's documents as they come, with its index. A failure ends them all."""
    if len(sources) == 1:  # the usual case, without a task for each token
        async for only in sources[0]:
            yield 0, only
        return
    # `asyncio.wait` would visit every source for each document.
    ready: asyncio.Queue[asyncio.Future[Any]] = asyncio.Queue()
    waiting: dict[asyncio.Future[Any], int] = {}

    def read_next(index: int) -> None:
        future = asyncio.ensure_future(anext(sources[index], None))
        future.add_done_callback(ready.put_nowait)
        waiting[future] = index

    try:
        for index in range(len(sources)):
            read_next(index)
        while waiting:
            future = await ready.get()
            index = waiting.pop(future)
            if (document := future.result()) is not None:
                yield index, document
                read_next(index)
    finally:
        for future in reversed(waiting):
            future.cancel()  # on one that has failed too, this marks its error as seen
