"""Submits a conversation, and reads the model's turn as deltas for a chat protocol to format."""

from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any

from finback.chat.constraint import CompiledRules
from finback.chat.parser import ReplyParser
from finback.chat.reply import Delta
from finback.chat.tokenizer import Tokenizer
from finback.core.errors import ContextLengthError
from finback.core.sampling import Token
from finback.engine.generation import Generation
from finback.server.http.admission import Ticket
from finback.server.protocol.conversation import Conversation
from finback.server.protocol.sampling import GenerationFields

LogprobFormat = Callable[[Tokenizer, Token], dict[str, Any]]
"""A protocol's way to write a token's log-probability."""


@dataclass(frozen=True)
class Increment:
    """What one token added to the reply."""

    deltas: list[Delta]
    logprob: dict[str, Any] | None = None
    is_reasoning: bool = False


class Turn:
    """One assistant turn in progress: a `Generation`, its parser and its token counts."""

    def __init__(
        self,
        rules: CompiledRules,
        parser: ReplyParser,
        generation: Generation,
        format_logprob: LogprobFormat | None,
    ) -> None:
        self.parser = parser  # says how the turn ended
        self.prompt_tokens = generation.prompt_tokens
        self.cached_tokens = 0  # prompt tokens from the prefix cache, set as the turn ends
        # Counted here, since the engine may run a few tokens past a stop string.
        self.completion_tokens = 0
        self.reasoning_tokens = 0
        self._rules = rules
        self._format_logprob = format_logprob
        self._generation = generation

    async def increments(self) -> AsyncIterator[Increment]:
        """Yield an increment for each sampled token, then one with what the parser held back."""
        parser = self.parser
        with self._generation as generation, self._rules.taking_blame():
            async for token in generation:
                yield self._increment(token)
                if parser.stopped:
                    break
            else:
                self.completion_tokens = generation.completion_tokens
        self.cached_tokens = generation.cached_tokens
        yield Increment(parser.finish(cut_off=generation.finish_reason == "length"))

    def _increment(self, token: Token) -> Increment:
        is_reasoning = self.parser.thinking
        self.completion_tokens += 1
        if is_reasoning:
            self.reasoning_tokens += 1
        logprob = None
        if token.logprob is not None and self._format_logprob is not None:
            logprob = self._format_logprob(self._rules.tokenizer, token)
        return Increment(self.parser.push(token.id), logprob, is_reasoning)


def start_turns(
    ticket: Ticket,
    conversation: Conversation,
    fields: GenerationFields,
    *,
    count: int = 1,
    logprobs: int | None = None,
    format_logprob: LogprobFormat | None = None,
) -> list[Turn]:
    """Encode a conversation, compile its rules, and submit `count` generations of it."""
    ticket.admit()
    conversation = conversation.with_defaults(ticket.defaults)
    prompt = ticket.prompt = conversation.prompt(ticket.tokenizer, ticket.limit)
    if len(prompt.tokens) >= ticket.ctx:  # which the engine would find only after the compiling
        raise ContextLengthError(len(prompt.tokens), ticket.ctx)
    rules = conversation.rules(fields.regex())
    compiled = CompiledRules(ticket.tokenizer, prompt, rules)
    turns = []
    for choice in range(count):
        parser = ReplyParser(
            ticket.tokenizer,
            prompt,
            fields.stop,
            one_call=rules.one_call,
            min_tokens=fields.min_tokens,
        )
        generation = fields.submit(
            ticket,
            prompt.tokens,
            choice=choice,
            logprobs=logprobs,
            constraint=compiled.start(),
            default_top_p=prompt.top_p,
        )
        turns.append(Turn(compiled, parser, generation, format_logprob))
    return turns
