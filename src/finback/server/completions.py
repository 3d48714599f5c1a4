"""`POST /v1/completions`: continues text or token ids as they are, with no template."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import ClassVar

from fastapi import Response
from pydantic import Field, field_validator

from finback.chat.decoding import TextDecoder, utf8_decoder
from finback.core.sampling import MAX_LOGPROBS, Token
from finback.server.admission import Job
from finback.server.delivery import Document, EventStream, WholeResponse
from finback.server.envelope import Envelope
from finback.server.fields import GenerationFields, Unsupported, read_json
from finback.server.logprobs import completion_logprobs

_OBJECT = "text_completion"
_DEFAULT_MAX_TOKENS = 16  # OpenAI's


class CompletionFields(GenerationFields):
    unsupported: ClassVar[Unsupported] = MappingProxyType(
        {**GenerationFields.unsupported, "suffix": ("",)}
    )

    prompt: str | list[int]
    logprobs: int | None = Field(default=None, ge=0, le=MAX_LOGPROBS)

    @field_validator("prompt", mode="before")
    @classmethod
    def _one_prompt(cls, prompt: object) -> object:
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
            if len(prompt) > 1:
                raise ValueError("finback takes one prompt a request, not a list of them")
            prompt = prompt[0]
        is_ids = isinstance(prompt, list) and all(type(token) is int for token in prompt)
        if not (isinstance(prompt, str) or is_ids):
            raise ValueError("Input should be a string or a list of token ids")
        return prompt


@dataclass(frozen=True)
class _Piece:
    """What one token added to the text. The last piece has no token, and ends it."""

    text: str
    token: Token | None = None
    offset: int = 0  # of the token in the completion, in characters
    finish_reason: str | None = None


def completion(job: Job, body: bytes) -> Response:
    fields = CompletionFields.read(read_json(body))
    answer = _Answer(job, fields)
    if fields.stream:
        return EventStream(answer.generation, answer.chunks())
    return WholeResponse(answer.generation, answer.whole)


class _Answer:
    def __init__(self, job: Job, fields: CompletionFields) -> None:
        prompt = fields.prompt
        if isinstance(prompt, str):
            prompt = job.tokenizer.encode(prompt, markers=True)
        self._fields = fields
        self._tokenizer = job.tokenizer
        self._envelope = Envelope("cmpl", job.name, len(prompt))
        self._decoder = TextDecoder(job.tokenizer, fields.stop)
        self.generation = fields.submit(
            job, prompt, logprobs=fields.logprobs, default_max_tokens=_DEFAULT_MAX_TOKENS
        )

    async def whole(self) -> Document:
        return self._document([piece async for piece in self._pieces()], usage=True)

    async def chunks(self) -> AsyncIterator[Document]:
        # A chunk for every token, even one with no text yet: load generators time the chunks.
        async for piece in self._pieces():
            yield self._document([piece], usage=False)
        if self._fields.stream_options.include_usage:
            yield self._envelope.wrap(_OBJECT, None, usage=True)

    async def _pieces(self) -> AsyncIterator[_Piece]:
        decoder = self._decoder
        offset, uncut = 0, utf8_decoder()  # the text with nothing held back for stop strings
        with self.generation:
            async for token in self.generation:
                self._envelope.completion_tokens += 1
                yield _Piece(decoder.push(token.id), token, offset)
                offset += len(uncut.decode(self._tokenizer.token_bytes(token.id)))
                if decoder.stopped:
                    break
            else:
                self._envelope.completion_tokens = self.generation.completion_tokens
        rest = decoder.finish()
        cut_off = self.generation.finish_reason == "length" and not decoder.stopped
        yield _Piece(rest, finish_reason="length" if cut_off else "stop")

    def _document(self, pieces: Sequence[_Piece], *, usage: bool) -> Document:
        logprobs = None
        if self._fields.logprobs is not None:
            tokens = [piece.token for piece in pieces if piece.token]
            offsets = [piece.offset for piece in pieces if piece.token]
            logprobs = completion_logprobs(self._tokenizer, tokens, offsets)
        choice = {
            "text": "".join(piece.text for piece in pieces),
            "logprobs": logprobs,
            "finish_reason": pieces[-1].finish_reason,
        }
        return self._envelope.wrap(_OBJECT, choice, usage=usage)
