"""Submits a conversation, and reads the model's turn as deltas for a chat protocol to format."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from finback.chat.constraint import CompiledRules
from finback.chat.parser import ReplyParser
from finback.chat.reply import Delta
from finback.chat.tokenizer import Tokenizer
from finback.engine.generation import Generation
from finback.server.http.admission import Job
from finback.server.openai.logprobs import chat_logprob
from finback.server.protocol.conversation import Conversation
from finback.server.protocol.sampling import GenerationFields


@dataclass(frozen=True)
class Piece:
    """What one token added to the reply."""

    deltas: list[Delta]
    logprob: dict[str, Any] | None = None
    is_reasoning: bool = False


class Turn:
    """One assistant turn in progress: a `Generation`, its parser and its token counts."""

    def __init__(self, tokenizer: Tokenizer, parser: ReplyParser, generation: Generation) -> None:
        self.parser = parser  # says how the turn ended
        self.prompt_tokens = generation.prompt_tokens
        self.cached_tokens = 0  # prompt tokens from the prefix cache, set as the turn ends
        # Counted here, since the engine may run a few tokens past a stop string.
        self.completion_tokens = 0
        self.reasoning_tokens = 0
        self._tokenizer = tokenizer
        self._generation = generation

    async def pieces(self) -> AsyncIterator[Piece]:
        """Yield a piece for each sampled token, then one with whatever the parser held back."""
        parser = self.parser
        with self._generation as generation:
            async for token in generation:
                is_reasoning = parser.thinking
                self.completion_tokens += 1
                if is_reasoning:
                    self.reasoning_tokens += 1
                logprob = None if token.logprob is None else chat_logprob(self._tokenizer, token)
                yield Piece(parser.push(token.id), logprob, is_reasoning)
                if parser.stopped:
                    break
            else:
                self.completion_tokens = generation.completion_tokens
        self.cached_tokens = generation.cached_tokens
        yield Piece(parser.finish(cut_off=generation.finish_reason == "length"))


def start_turns(
    job: Job,
    conversation: Conversation,
    fields: GenerationFields,
    *,
    count: int = 1,
    logprobs: int | None = None,
) -> list[Turn]:
    """Encode a conversation, compile its rules, and submit `count` generations of it."""
    prompt = job.prompt = conversation.prompt(job.tokenizer)
    rules = conversation.rules()
    compiled = CompiledRules(job.tokenizer, prompt, rules)
    turns = []
    for choice in range(count):
        parser = ReplyParser(job.tokenizer, prompt, fields.stop, one_call=rules.one_call)
        generation = fields.submit(
            job,
            prompt.tokens,
            choice=choice,
            logprobs=logprobs,
            constraint=compiled.start(),
            default_top_p=prompt.top_p,
        )
        turns.append(Turn(job.tokenizer, parser, generation))
    return turns
