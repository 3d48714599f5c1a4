"""`POST /v1/chat/completions`. A whole answer is the join of what a stream would send."""

from collections.abc import AsyncIterator, Iterable
from typing import Any

from fastapi import Response

from finback.chat.reply import CallArguments, CallStart, Content, Delta, Reasoning, Reply
from finback.server.http.admission import Ticket
from finback.server.http.body import parses_body, read_json
from finback.server.http.delivery import Document
from finback.server.http.errors import FieldError
from finback.server.openai.chat_request import ChatRequest
from finback.server.openai.choices import deliver_choices
from finback.server.openai.logprobs import chat_logprob
from finback.server.protocol.counting import check_turns
from finback.server.protocol.turn import Increment, Turn, start_turns


@parses_body
def chat_completion(ticket: Ticket, body: bytes) -> Response:
    document = read_json(body, ticket.ctx)
    check_turns(document.get("messages"), ticket.limit)
    request = ChatRequest.read(document).with_defaults(ticket.defaults)
    if request.top_logprobs and not request.logprobs:
        raise FieldError("top_logprobs", "top_logprobs needs logprobs to be true.")
    logprobs = request.top_logprobs if request.logprobs else None
    turns = start_turns(
        ticket,
        request.conversation(),
        request,
        count=request.n,
        logprobs=logprobs,
        format_logprob=chat_logprob,
    )
    return deliver_choices(
        ticket,
        [_Choice(turn, request) for turn in turns],
        request,
        prompt_tokens=turns[0].prompt_tokens,
        id_prefix="chatcmpl",
        kind="chat.completion.chunk" if request.stream else "chat.completion",
    )


class _Choice:
    """One turn as a `Choice` of Chat Completions."""

    def __init__(self, turn: Turn, request: ChatRequest) -> None:
        self._turn = turn
        self._logprobs = request.logprobs
        self._hides_reasoning = request.reasoning.exclude

    @property
    def cached_tokens(self) -> int:
        return self._turn.cached_tokens

    @property
    def completion_tokens(self) -> int:
        return self._turn.completion_tokens

    @property
    def reasoning_tokens(self) -> int:
        return self._turn.reasoning_tokens

    async def whole(self) -> Document:
        increments = [increment async for increment in self._increments()]
        reply = Reply.join(delta for increment in increments for delta in increment.deltas)
        return {
            "message": {**reply.message(), "refusal": None},
            "logprobs": _logprobs(increments) if self._logprobs else None,
            "finish_reason": self._turn.parser.finish_reason,
        }

    async def chunks(self) -> AsyncIterator[Document]:
        yield _chunk({"role": "assistant", "content": ""})
        async for increment in self._increments():
            deltas = [_wire_delta(delta) for delta in increment.deltas]
            if increment.logprob:
                yield _chunk(deltas.pop(0) if deltas else {}, _logprobs([increment]))
            for delta in deltas:
                yield _chunk(delta)
        yield _chunk({}, finish_reason=self._turn.parser.finish_reason)

    async def _increments(self) -> AsyncIterator[Increment]:
        async for increment in self._turn.increments():
            if self._hides_reasoning:
                deltas: list[Delta] = [d for d in increment.deltas if not isinstance(d, Reasoning)]
                yield Increment(deltas, None if increment.is_reasoning else increment.logprob)
            else:
                yield increment


def _chunk(
    delta: Document, logprobs: Document | None = None, finish_reason: str | None = None
) -> Document:
    return {"delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}


def _wire_delta(delta: Delta) -> Document:
    match delta:
        case Reasoning(text):
            return {"reasoning_content": text}
        case Content(text):
            return {"content": text}
        case CallStart(index, call_id, name):
            call = {"index": index, "id": call_id, "type": "function"}
            return {"tool_calls": [{**call, "function": {"name": name, "arguments": ""}}]}
        case CallArguments(index, text):
            return {"tool_calls": [{"index": index, "function": {"arguments": text}}]}


def _logprobs(increments: Iterable[Increment]) -> Document:
    """Return a choice's `logprobs`, with the reasoning's tokens apart as in DeepSeek's API."""
    lists: dict[str, list[dict[str, Any]]] = {"content": []}
    for increment in increments:
        if increment.logprob:
            name = "reasoning_content" if increment.is_reasoning else "content"
            lists.setdefault(name, []).append(increment.logprob)
    return {**lists, "refusal": None}
