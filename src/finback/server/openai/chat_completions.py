"""`POST /v1/chat/completions`. A whole answer is the join of the pieces that a stream sends."""

from collections.abc import AsyncIterator, Iterable
from typing import Any

from fastapi import Response

from finback.chat.reply import CallArguments, CallStart, Content, Delta, Reasoning, Reply
from finback.server.http.admission import Job
from finback.server.http.body import parses_body, read_json
from finback.server.http.delivery import Document
from finback.server.http.errors import FieldError
from finback.server.openai.chat_request import ChatRequest
from finback.server.openai.choices import deliver_choices
from finback.server.openai.logprobs import chat_logprob
from finback.server.protocol.counting import check_turns
from finback.server.protocol.turn import Piece, Turn, start_turns


@parses_body
def chat_completion(job: Job, body: bytes) -> Response:
    document = read_json(body, job.ctx)
    check_turns(document.get("messages"), job.limit)
    request = ChatRequest.read(document).with_defaults(job.defaults)
    if request.top_logprobs and not request.logprobs:
        raise FieldError("top_logprobs", "top_logprobs needs logprobs to be true.")
    logprobs = request.top_logprobs if request.logprobs else None
    turns = start_turns(
        job,
        request.conversation(),
        request,
        count=request.n,
        logprobs=logprobs,
        format_logprob=chat_logprob,
    )
    return deliver_choices(
        job,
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
        pieces = [piece async for piece in self._pieces()]
        reply = Reply.join(delta for piece in pieces for delta in piece.deltas)
        return {
            "message": {**reply.message(), "refusal": None},
            "logprobs": _logprobs(pieces) if self._logprobs else None,
            "finish_reason": self._turn.parser.finish_reason,
        }

    async def chunks(self) -> AsyncIterator[Document]:
        yield _chunk({"role": "assistant", "content": ""})
        async for piece in self._pieces():
            deltas = [_wire_delta(delta) for delta in piece.deltas]
            if piece.logprob:
                yield _chunk(deltas.pop(0) if deltas else {}, _logprobs([piece]))
            for delta in deltas:
                yield _chunk(delta)
        yield _chunk({}, finish_reason=self._turn.parser.finish_reason)

    async def _pieces(self) -> AsyncIterator[Piece]:
        async for piece in self._turn.pieces():
            if self._hides_reasoning:
                deltas: list[Delta] = [d for d in piece.deltas if not isinstance(d, Reasoning)]
                yield Piece(deltas, None if piece.is_reasoning else piece.logprob)
            else:
                yield piece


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


def _logprobs(pieces: Iterable[Piece]) -> Document:
    """Return a choice's `logprobs`, with the reasoning's tokens apart as in DeepSeek's API."""
    lists: dict[str, list[dict[str, Any]]] = {"content": []}
    for piece in pieces:
        if piece.logprob:
            name = "reasoning_content" if piece.is_reasoning else "content"
            lists.setdefault(name, []).append(piece.logprob)
    return {**lists, "refusal": None}
