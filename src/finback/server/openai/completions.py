"""`POST /v1/completions`: continues text or token ids with no template, or fills in a middle."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Annotated, ClassVar

from fastapi import Response
from fastapi.concurrency import run_in_threadpool
from pydantic import Field, field_validator

from finback.chat.constraint import CompiledRules
from finback.chat.decoding import TextDecoder, utf8_decoder
from finback.chat.infill import infill_prompt
from finback.chat.prompt import Prompt
from finback.chat.rules import Rules
from finback.core.errors import ContextLengthError
from finback.core.sampling import MAX_LOGPROBS, Token
from finback.server.http.admission import Ticket
from finback.server.http.body import parses_body, read_json
from finback.server.http.delivery import Document
from finback.server.http.errors import FieldError
from finback.server.openai.choices import deliver_choices
from finback.server.openai.logprobs import completion_logprobs
from finback.server.protocol.fields import NO_LIMIT, Unsupported
from finback.server.protocol.sampling import LIMIT_NAMES, MAX_CHOICES, ChoiceFields

_INTEGER = frozenset({int})


class CompletionRequest(ChoiceFields):
    """The validated body of `POST /v1/completions`."""

    unsupported: ClassVar[Unsupported] = MappingProxyType(
        {**ChoiceFields.unsupported, "response_format": ({"type": "text"},)}
    )

    prompt: list[str | list[int]]
    suffix: str = ""
    max_tokens: Annotated[Annotated[int, Field(ge=0)] | None, NO_LIMIT] = Field(
        default=16, validation_alias=LIMIT_NAMES
    )
    logprobs: int | None = Field(default=None, ge=0, le=MAX_LOGPROBS)
    echo: bool = False

    @field_validator("prompt", mode="plain")
    @classmethod
    def _one_or_many(cls, prompt: object) -> object:
        if _is_prompt(prompt):
            return [prompt]
        if isinstance(prompt, list) and all(map(_is_prompt, prompt[: MAX_CHOICES + 1])):
            return prompt  # with more prompts than were checked, it is refused for their number
        raise ValueError("Input should be a string or a list of token ids, or a list of those")


def _is_prompt(value: object) -> bool:
    is_ids = isinstance(value, list) and _INTEGER.issuperset(map(type, value))
    return is_ids or isinstance(value, str)


@parses_body
def completion(ticket: Ticket, body: bytes) -> Response:
    document = read_json(body, ticket.ctx)
    _check_id_counts(document.get("prompt"), ticket.ctx)
    request = CompletionRequest.read(document).with_defaults(ticket.defaults)
    if request.suffix and request.echo:
        raise FieldError("suffix", "suffix cannot go with echo.")
    if request.max_tokens == 0 and not request.echo:
        raise FieldError("max_tokens", "max_tokens may be 0 only with echo.")
    if len(request.prompt) * request.n > MAX_CHOICES:
        raise FieldError(
            "prompt",
            f"The number of prompts times n may be {MAX_CHOICES} at most. "
            "Each string in a list is a prompt, and token ids are numbers.",
        )
    ticket.admit()
    prompts = _encoded(ticket, request.prompt, request.suffix)
    rules = CompiledRules(
        ticket.tokenizer, Prompt([], thinking=False, tools=False), Rules(regex=request.regex())
    )
    return deliver_choices(
        ticket,
        [
            _Choice(ticket, request, rules, prompt, at)
            for prompt in prompts
            for at in range(request.n)
        ],
        request,
        prompt_tokens=sum(map(len, prompts)),
        id_prefix="cmpl",
        kind="text_completion",
        echo=request.echo,
    )


def _check_id_counts(prompt: object, ctx: int) -> None:
    """Refuse a list of ids for its length, since to look at millions would hold the GIL."""
    if isinstance(prompt, list):
        for ids in (prompt, *prompt[:MAX_CHOICES]):
            if isinstance(ids, list) and len(ids) >= ctx and isinstance(ids[0], int):
                raise ContextLengthError(len(ids), ctx)


def _encoded(ticket: Ticket, prompts: Sequence[str | list[int]], suffix: str) -> list[list[int]]:
    """Return each prompt's ids. The longest goes first, as the likeliest to be refused."""
    encoded = {}
    after = ticket.tokenizer.encode_within(suffix, ticket.limit, markers=False)
    for index, prompt in sorted(enumerate(prompts), key=lambda pair: -len(pair[1])):
        if isinstance(prompt, str):
            # Around a hole, the text is a file's, and a marker in it would move the hole.
            tokens = ticket.tokenizer.encode_within(prompt, ticket.limit, markers=not suffix)
        else:
            tokens = prompt
        encoded[index] = infill_prompt(ticket.tokenizer, tokens, after) if suffix else tokens
        if len(encoded[index]) >= ticket.ctx:
            raise ContextLengthError(len(encoded[index]), ticket.ctx)
    return [encoded[index] for index in range(len(prompts))]


@dataclass(frozen=True)
class _Increment:
    text: str
    tokens: Sequence[Token] = ()
    offsets: Sequence[int] = ()  # of each token in the choice's text, in characters
    finish_reason: str | None = None


class _Choice:
    """One generation as a `Choice` of Completions. The constructor submits it."""

    def __init__(
        self,
        ticket: Ticket,
        request: CompletionRequest,
        rules: CompiledRules,
        prompt: list[int],
        choice: int,
    ) -> None:
        self.completion_tokens = self.reasoning_tokens = 0
        self._request = request
        self._rules = rules
        self._prompt = prompt
        self._tokenizer = ticket.tokenizer
        self._decoder = TextDecoder(ticket.tokenizer, request.stop, min_tokens=request.min_tokens)
        self._length = 0  # of the text so far, with nothing held back for stop strings
        self._offset_decoder = utf8_decoder()
        # Scorers drop the last entry of an echo as the sampled one. If that token ends the
        # sequence it must be listed all the same, and the engine yields it only under ignore_eos.
        self._listed_eos = (
            ticket.vocabulary.eos if request.echo and not request.ignore_eos else None
        )
        changes = {
            "max_tokens": 1 if request.max_tokens == 0 else request.max_tokens,
            "ignore_eos": request.ignore_eos or request.echo,
        }
        self._generation = request.model_copy(update=changes).submit(
            ticket,
            prompt,
            choice=choice,
            logprobs=request.logprobs,
            prompt_logprobs=request.logprobs if request.echo else None,
            constraint=rules.start(),
        )

    @property
    def cached_tokens(self) -> int:
        return self._generation.cached_tokens

    async def whole(self) -> Document:
        return await run_in_threadpool(
            self._document, [increment async for increment in self._increments()]
        )

    async def chunks(self) -> AsyncIterator[Document]:
        # A chunk for every token, even one with no text yet: load generators time the chunks.
        async for increment in self._increments():
            if len(increment.tokens) > 1:  # an echo, whose tables can take seconds
                yield await run_in_threadpool(self._document, [increment])
            else:
                yield self._document([increment])

    async def _increments(self) -> AsyncIterator[_Increment]:
        decoder, at_eos = self._decoder, False
        with self._generation as generation, self._rules.taking_blame():
            async for token in generation:
                if self._request.echo and not self.completion_tokens:
                    yield await run_in_threadpool(self._echo)
                if self._request.max_tokens == 0:
                    break
                self.completion_tokens += 1
                at_eos = token.id == self._listed_eos
                yield self._increment("" if at_eos else decoder.push(token.id), [token])
                if at_eos or decoder.stopped:
                    break
            else:
                self.completion_tokens = generation.completion_tokens
        rest = decoder.finish()
        stopped = at_eos or decoder.stopped or generation.finish_reason == "stop"
        yield _Increment(rest, finish_reason="stop" if stopped else "length")

    def _echo(self) -> _Increment:
        text = self._tokenizer.decode(self._prompt)
        increment = self._increment(text, [Token(self._prompt[0]), *self._generation.prompt_scores])
        self._length, self._offset_decoder = len(text), utf8_decoder()
        return increment

    def _increment(self, text: str, tokens: Sequence[Token]) -> _Increment:
        offsets = []
        for token in tokens:
            offsets.append(self._length)
            self._length += len(self._offset_decoder.decode(self._tokenizer.token_bytes(token.id)))
        return _Increment(text, tokens, offsets)

    def _document(self, increments: Sequence[_Increment]) -> Document:
        logprobs = None
        if self._request.logprobs is not None:
            tokens = [token for increment in increments for token in increment.tokens]
            offsets = [offset for increment in increments for offset in increment.offsets]
            logprobs = completion_logprobs(self._tokenizer, tokens, offsets)
        return {
            "text": "".join(increment.text for increment in increments),
            "logprobs": logprobs,
            "finish_reason": increments[-1].finish_reason,
        }
