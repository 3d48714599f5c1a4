"""`POST /v1/responses`. A whole answer is the response that a stream's last event holds."""

import asyncio
import itertools
import secrets
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

from fastapi import Response
from fastapi.concurrency import run_in_threadpool

from finback.core.errors import RequestError
from finback.server.http.admission import Ticket
from finback.server.http.body import LARGE_BYTES, parses_body, read_json
from finback.server.http.delivery import Document, EventStream, WholeResponse, named_event
from finback.server.http.errors import openai_error
from finback.server.openai.logprobs import chat_logprob
from finback.server.openai.response_store import ResponseStore
from finback.server.openai.responses_input import check_readable
from finback.server.openai.responses_request import ResponsesRequest, StoredItems
from finback.server.openai.responses_stored import Keeper, conversation_so_far, resolved
from finback.server.openai.responses_tools import CUSTOM_ARGUMENT, call_heads
from finback.server.openai.responses_truncation import kept_items
from finback.server.protocol.blocks import Block, Closed, Grew, Opened, block_changes
from finback.server.protocol.counting import check_turns, counting_limit
from finback.server.protocol.turn import Turn, start_turns


def response(store: ResponseStore, ticket: Ticket, body: bytes) -> Response:
    return parses_body(partial(_response, store))(ticket, body)


def _response(store: ResponseStore, ticket: Ticket, body: bytes) -> Response:
    document = read_json(body, ticket.ctx)
    previous = document.get("previous_response_id")
    history = conversation_so_far(store, ticket, previous) if isinstance(previous, str) else []
    size = len(body) + sum(map(len, history))
    # A long history is parsed as a large body is, whose lock `parses_body` holds already.
    with ticket.large_body_lock if len(body) <= LARGE_BYTES < size else nullcontext():
        request, items = _read(store, ticket, document, history, size)
        (turn,) = start_turns(
            ticket,
            request.conversation(ticket.tokenizer.format),
            request,
            logprobs=request.logprobs,
            format_logprob=chat_logprob,
        )
        keeper = Keeper(store, ticket, items) if request.store else None
    answer = _Answer(ticket.name, request, document, turn, keeper)
    # A router learns from this header which replica has the stored response.
    headers = {"x-response-id": answer.id} if keeper else {}
    if not request.stream:
        return WholeResponse(answer.whole, headers)
    # Codex counts only events as signs of life, not comments.
    return EventStream(
        answer.events(), keep_alive=answer.in_progress, failure=answer.failed, headers=headers
    )


def _read(
    store: ResponseStore, ticket: Ticket, document: Document, history: list[bytes], size: int
) -> tuple[ResponsesRequest, list[Any]]:
    """Return the request with all the input that the model is shown, and that input as JSON."""
    own = document.get("input")
    if isinstance(own, str):
        own = [{"role": "user", "content": own}]
    elif own is None and history:
        own = []
    if isinstance(own, list):
        own = resolved(store, ticket, own, size)
    earlier = [item for part in history for item in read_json(part, ticket.ctx)["items"]]
    items = earlier + own if isinstance(own, list) else earlier
    may_truncate = document.get("truncation") == "auto"
    check_turns(items, counting_limit(ticket, size) if may_truncate else ticket.limit)
    # The request's own items are checked alone, so that an error gives the index that was sent.
    request = ResponsesRequest.read({**document, "input": own}).with_defaults(ticket.defaults)
    check_readable(request.input)
    request = request.with_input(StoredItems.read({"items": earlier}).items + request.input)
    if not may_truncate:
        return request, items
    ticket.admit()
    kept = kept_items(ticket, request)
    return request.with_input([request.input[at] for at in kept]), [items[at] for at in kept]


class _Answer:
    """Formats one turn as a response object, or as the events that stream it.

    Some clients read only a reasoning item's content and some only its summary, so both hold the
    text. One of them streams and the other follows whole, or a client that reads both would show
    their deltas interleaved.
    """

    def __init__(
        self,
        model: str,
        request: ResponsesRequest,
        sent: Document,
        turn: Turn,
        keeper: Keeper | None,
    ) -> None:
        self._turn = turn
        self._keeper = keeper
        self._has_summary = request.reasoning.summary != "none"
        self._streams_summary = request.reasoning.summary not in (None, "none")
        self._call_heads = call_heads(request.all_tools)
        self._key = secrets.token_hex(12)
        self.id = f"resp_{self._key}"
        self._numbers = itertools.count()
        self._output: list[Document] = []
        self._head = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "instructions": request.instructions,
            "max_output_tokens": request.max_tokens,
            "metadata": sent.get("metadata") or {},
            "parallel_tool_calls": request.parallel_tool_calls,
            "temperature": request.temperature,
            "top_p": request.top_p,
            "tool_choice": sent.get("tool_choice") or "auto",
            "tools": sent.get("tools") or [],
            "previous_response_id": request.previous_response_id,
            "store": request.store,
            "truncation": request.truncation,
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }

    async def whole(self) -> Document:
        async for change in block_changes(self._turn):
            if isinstance(change, Closed):
                self._output.append(self._item(change.block))
        return await run_in_threadpool(self._kept, self._ended())

    async def events(self) -> AsyncIterator[str]:
        try:
            async for event in self._events():
                yield event
        except (asyncio.CancelledError, GeneratorExit):
            # The client may yet refer to the items that it got before it left.
            self._kept(self._response("cancelled"))
            raise
        ended = self._kept(self._ended())
        yield self._event(ended["status"], response=ended)

    async def _events(self) -> AsyncIterator[str]:
        yield self._event("created", response=self._response("in_progress"))
        yield self.in_progress()
        async for change in block_changes(self._turn):
            match change:
                case Opened(block):
                    events = self._opening(block)
                case Grew():
                    events = self._growth(change)
                case Closed(block):
                    events = self._closing(block)
            for event in events:
                yield event

    def in_progress(self) -> str:
        return self._event("in_progress", response=self._response("in_progress"))

    def failed(self, error: Exception) -> str:
        code = "invalid_prompt" if isinstance(error, RequestError) else "server_error"
        cause = {"code": code, "message": openai_error(error)["error"]["message"]}
        return self._event("failed", response=self._kept(self._response("failed", error=cause)))

    def _kept(self, response: Document) -> Document:
        """Store a response that has ended, before the client can learn so and continue it."""
        if self._keeper is not None:
            self._keeper.keep(response)
        return response

    def _opening(self, block: Block) -> Iterator[str]:
        item = {**self._item(block), "status": "in_progress"}
        parts = item.get("content", ())
        if parts:
            item["content"] = []
        summary = item.get("summary", ())
        if summary:
            item["summary"] = []
        yield self._event("output_item.added", output_index=block.index, item=item)
        for part in parts:
            yield self._part_event("content_part.added", block, part=part)
        for part in summary:
            yield self._summary_event("part.added", block, part=part)

    def _growth(self, growth: Grew) -> Iterator[str]:
        block, text = growth.block, growth.text
        match self._type(block):
            case "reasoning" if self._streams_summary:
                yield self._summary_event("text.delta", block, delta=text)
            case "reasoning":
                yield self._part_event("reasoning_text.delta", block, delta=text)
            case "message":
                logprobs = growth.logprobs
                yield self._part_event("output_text.delta", block, delta=text, logprobs=logprobs)
            case "function_call":
                yield self._item_event("function_call_arguments.delta", block, delta=text)

    def _closing(self, block: Block) -> Iterator[str]:
        item, text = self._item(block), block.text
        match item["type"]:
            case "reasoning":
                if self._streams_summary:
                    yield self._part_event("reasoning_text.delta", block, delta=text)
                elif self._has_summary:
                    yield self._summary_event("text.delta", block, delta=text)
                for part in item["summary"]:
                    yield self._summary_event("text.done", block, text=text)
                    yield self._summary_event("part.done", block, part=part)
                yield self._part_event("reasoning_text.done", block, text=text)
            case "message":
                logprobs = block.logprobs
                yield self._part_event("output_text.done", block, text=text, logprobs=logprobs)
            case "function_call":
                done = {"name": item["name"], "arguments": text}
                yield self._item_event("function_call_arguments.done", block, **done)
            case "custom_tool_call":  # its text is known only once the arguments parse
                yield self._item_event("custom_tool_call_input.delta", block, delta=item["input"])
                yield self._item_event("custom_tool_call_input.done", block, input=item["input"])
        for part in item.get("content", ()):
            yield self._part_event("content_part.done", block, part=part)
        self._output.append(item)
        yield self._event("output_item.done", output_index=block.index, item=item)

    def _type(self, block: Block) -> str:
        if block.kind == "call":
            return self._call_heads.get(block.name, {}).get("type", "function_call")
        return "reasoning" if block.kind == "reasoning" else "message"

    def _id(self, block: Block) -> str:
        prefix = {"reasoning": "rs", "content": "msg", "call": "fc"}[block.kind]
        return f"{prefix}_{self._key}{block.index:02}"

    def _item(self, block: Block) -> dict[str, Any]:
        item: dict[str, Any] = {"id": self._id(block), "type": self._type(block)}
        is_whole = self._turn.parser.finish_reason != "length"  # None until the last block
        if block.kind == "reasoning":
            summary = [{"type": "summary_text", "text": block.text}]
            item["summary"] = summary if self._has_summary else []
            item["content"] = [{"type": "reasoning_text", "text": block.text}]
        elif block.kind == "content":
            part = {"type": "output_text", "text": block.text, "annotations": []}
            item |= {"role": "assistant", "content": [{**part, "logprobs": block.logprobs}]}
        else:
            arguments = block.arguments()
            is_whole = arguments is not None
            item |= {"call_id": block.call_id, "name": block.name}
            item |= self._call_heads.get(block.name, {})
            if item["type"] == "function_call":
                item["arguments"] = block.text
            else:
                text = (arguments or {}).get(CUSTOM_ARGUMENT)
                item["input"] = text if isinstance(text, str) else ""
        return {**item, "status": "completed" if is_whole else "incomplete"}

    def _ended(self) -> Document:
        turn = self._turn
        usage = {
            "input_tokens": turn.prompt_tokens,
            "input_tokens_details": {"cached_tokens": turn.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": turn.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": turn.reasoning_tokens},
            "total_tokens": turn.prompt_tokens + turn.completion_tokens,
        }
        if turn.parser.finish_reason != "length":
            return self._response("completed", usage=usage)
        details = {"reason": "max_output_tokens"}
        return self._response("incomplete", usage=usage, incomplete_details=details)

    def _response(self, status: str, **fields: Any) -> Document:
        return {**self._head, "status": status, "output": self._output, **fields}

    def _part_event(self, kind: str, block: Block, **fields: Any) -> str:
        return self._item_event(kind, block, content_index=0, **fields)

    def _summary_event(self, kind: str, block: Block, **fields: Any) -> str:
        return self._item_event(f"reasoning_summary_{kind}", block, summary_index=0, **fields)

    def _item_event(self, kind: str, block: Block, **fields: Any) -> str:
        return self._event(kind, item_id=self._id(block), output_index=block.index, **fields)

    def _event(self, kind: str, **fields: Any) -> str:
        head = {"type": f"response.{kind}", "sequence_number": next(self._numbers)}
        return named_event({**head, **fields})
