"""`POST /v1/chat/completions`. A whole answer is the join of the pieces that a stream sends."""

from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass
from typing import Any

from fastapi import Response
from pydantic import Field

from finback.chat.parser import ReplyParser
from finback.chat.reply import CallArguments, CallStart, Content, Delta, Reasoning, Reply
from finback.core.sampling import MAX_LOGPROBS
from finback.server.admission import Job
from finback.server.conversation import Conversation
from finback.server.delivery import Document, EventStream, WholeResponse
from finback.server.envelope import Envelope
from finback.server.errors import FieldError
from finback.server.fields import GenerationFields, read_json
from finback.server.logprobs import chat_logprob

_CHUNK = "chat.completion.chunk"


class ChatFields(GenerationFields):
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_LOGPROBS)
    parallel_tool_calls: bool = True


@dataclass(frozen=True)
class _Piece:
    """What one token added to the reply."""

    deltas: list[Delta]
    logprob: dict[str, Any] | None = None
    is_reasoning: bool = False


def chat_completion(job: Job, body: bytes) -> Response:
    document = read_json(body)
    fields = ChatFields.read(document)
    if fields.top_logprobs and not fields.logprobs:
        raise FieldError("top_logprobs", "top_logprobs needs logprobs to be true.")
    answer = _Answer(job, fields, Conversation.read(document))
    if fields.stream:
        return EventStream(answer.generation, answer.chunks())
    return WholeResponse(answer.generation, answer.whole)


class _Answer:
    def __init__(self, job: Job, fields: ChatFields, conversation: Conversation) -> None:
        prompt = conversation.prompt(job.tokenizer)
        self._fields = fields
        self._tokenizer = job.tokenizer
        self._envelope = Envelope("chatcmpl", job.name, len(prompt.tokens))
        self._parser = ReplyParser(
            job.tokenizer, prompt, fields.stop, one_call=not fields.parallel_tool_calls
        )
        self.generation = fields.submit(
            job,
            prompt.tokens,
            logprobs=fields.top_logprobs if fields.logprobs else None,
            default_top_p=prompt.top_p,
        )

    async def whole(self) -> Document:
        pieces = [piece async for piece in self._pieces()]
        choice = {
            "message": Reply.join(delta for piece in pieces for delta in piece.deltas).message(),
            "logprobs": _logprobs(pieces) if self._fields.logprobs else None,
            "finish_reason": self._parser.finish_reason,
        }
        return self._envelope.wrap("chat.completion", choice, usage=True)

    async def chunks(self) -> AsyncIterator[Document]:
        yield self._chunk({"role": "assistant", "content": ""})
        async for piece in self._pieces():
            deltas = [_wire_delta(delta) for delta in piece.deltas]
            if piece.logprob:
                yield self._chunk(deltas.pop(0) if deltas else {}, _logprobs([piece]))
            for delta in deltas:
                yield self._chunk(delta)
        yield self._chunk({}, finish_reason=self._parser.finish_reason)
        if self._fields.stream_options.include_usage:
            yield self._envelope.wrap(_CHUNK, None, usage=True)

    async def _pieces(self) -> AsyncIterator[_Piece]:
        parser = self._parser
        with self.generation:
            async for token in self.generation:
                self._envelope.completion_tokens += 1
                logprob = chat_logprob(self._tokenizer, token) if self._fields.logprobs else None
                is_reasoning = parser.thinking
                yield _Piece(parser.push(token.id), logprob, is_reasoning)
                if parser.stopped:
                    break
            else:
                self._envelope.completion_tokens = self.generation.completion_tokens
        yield _Piece(parser.finish(cut_off=self.generation.finish_reason == "length"))

    def _chunk(
        self, delta: Document, logprobs: Document | None = None, finish_reason: str | None = None
    ) -> Document:
        choice = {"delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}
        return self._envelope.wrap(_CHUNK, choice, usage=False)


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


def _logprobs(pieces: Iterable[_Piece]) -> Document:
    """As DeepSeek's API does, this lists the reasoning's tokens apart from the answer's."""
    lists: dict[str, list[dict[str, Any]]] = {"content": []}
    for piece in pieces:
        if piece.logprob:
            name = "reasoning_content" if piece.is_reasoning else "content"
            lists.setdefault(name, []).append(piece.logprob)
    return lists
