"""`POST /v1/messages` and `/v1/messages/count_tokens`: Anthropic's protocol."""

import secrets
from collections.abc import AsyncIterator
from typing import Any

from fastapi import Response
from fastapi.responses import JSONResponse

from finback.chat.length import TokenLimit
from finback.server.anthropic.messages_request import MessagesRequest
from finback.server.http.admission import Ticket
from finback.server.http.body import parses_body, read_json
from finback.server.http.delivery import Document, EventStream, WholeResponse, named_event
from finback.server.http.errors import anthropic_error
from finback.server.protocol.blocks import Block, Closed, Grew, Opened, block_changes
from finback.server.protocol.counting import check_turns, counting_limit
from finback.server.protocol.turn import Turn, start_turns

_SIGNATURE = "finback"  # clients drop a thinking block without one; nothing checks it


@parses_body
def message(ticket: Ticket, body: bytes) -> Response:
    request = _read(ticket, body, ticket.limit)
    (turn,) = start_turns(ticket, request.conversation(ticket.tokenizer.format), request)
    answer = _Answer(ticket.name, turn, request.max_tokens)
    if not request.stream:
        return WholeResponse(answer.whole)
    return EventStream(
        answer.events(),
        keep_alive=lambda: _event("ping"),
        failure=lambda error: named_event(anthropic_error(error)),
    )


@parses_body
def count_tokens(ticket: Ticket, body: bytes) -> Response:
    limit = counting_limit(ticket, len(body))
    request = _read(ticket, body, limit)
    conversation = request.conversation(ticket.tokenizer.format).with_defaults(ticket.defaults)
    prompt = conversation.prompt(ticket.tokenizer, limit)
    return JSONResponse({"input_tokens": len(prompt.tokens)})


def _read(ticket: Ticket, body: bytes, limit: TokenLimit) -> MessagesRequest:
    document = read_json(body, ticket.ctx)
    check_turns(document.get("messages"), limit)
    return MessagesRequest.read(document).with_defaults(ticket.defaults)


class _Answer:
    """Formats one turn as a message object, or as the events that stream it."""

    def __init__(self, model: str, turn: Turn, max_tokens: int | None) -> None:
        self._turn = turn
        self._max_tokens = max_tokens
        self._blocks: list[Block] = []
        self._head = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": model,
        }

    async def whole(self) -> Document:
        async for change in block_changes(self._turn):
            if isinstance(change, Closed):
                self._blocks.append(change.block)
        content = [_content(block, _SIGNATURE) for block in self._blocks]
        return {**self._head, "content": content, **self._ending(), "usage": self._usage()}

    async def events(self) -> AsyncIterator[str]:
        empty: Document = {"content": [], "stop_reason": None, "stop_sequence": None}
        yield _event("message_start", message={**self._head, **empty, "usage": self._usage()})
        async for change in block_changes(self._turn):
            index = change.block.index
            match change:
                case Opened(block):
                    yield _event("content_block_start", index=index, content_block=_content(block))
                case Grew(block, text):
                    yield _event("content_block_delta", index=index, delta=_delta(block, text))
                case Closed(block):
                    self._blocks.append(block)
                    if block.kind == "reasoning":
                        signature = {"type": "signature_delta", "signature": _SIGNATURE}
                        yield _event("content_block_delta", index=index, delta=signature)
                    yield _event("content_block_stop", index=index)
        yield _event("message_delta", delta=self._ending(), usage=self._usage())
        yield _event("message_stop")

    def _ending(self) -> Document:
        parser = self._turn.parser
        # This protocol cannot show broken arguments as they are, and "tool_use" would run them.
        broken = any(b.kind == "call" and b.arguments() is None for b in self._blocks)
        if parser.cut_off and self._turn.completion_tokens != self._max_tokens:
            reason = "model_context_window_exceeded"
        elif broken or parser.finish_reason == "length":
            reason = "max_tokens"
        elif parser.finish_reason == "tool_calls":
            reason = "tool_use"
        else:
            reason = "end_turn" if parser.stop_string is None else "stop_sequence"
        stop_sequence = parser.stop_string if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": stop_sequence}

    def _usage(self) -> Document:
        """Return the `usage` object, in which the three kinds of input add up to the prompt."""
        turn = self._turn
        return {
            "input_tokens": turn.prompt_tokens - turn.cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": turn.cached_tokens,
            "output_tokens": turn.completion_tokens,
            "output_tokens_details": {"thinking_tokens": turn.reasoning_tokens},
        }


def _content(block: Block, signature: str = "") -> Document:
    match block.kind:
        case "reasoning":
            return {"type": "thinking", "thinking": block.text, "signature": signature}
        case "content":
            return {"type": "text", "text": block.text}
        case "call":
            arguments = block.arguments() or {}
            return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}


def _delta(block: Block, text: str) -> Document:
    match block.kind:
        case "reasoning":
            return {"type": "thinking_delta", "thinking": text}
        case "content":
            return {"type": "text_delta", "text": text}
        case "call":
            return {"type": "input_json_delta", "partial_json": text}


def _event(kind: str, **fields: Any) -> str:
    return named_event({"type": kind, **fields})
