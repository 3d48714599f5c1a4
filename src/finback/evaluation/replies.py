"""Puts a question to a model, and compares two runs of one question."""

import json
import statistics
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from finback.api import Model
from finback.chat.parser import ReplyParser
from finback.chat.prompt import encode_chat
from finback.chat.reply import Reply, ToolCall
from finback.core.sampling import Token
from finback.evaluation.questions import Question

SHORT_REPLY_TOKENS = 64
LONG_REPLY_TOKENS = 1024  # for one that reasons, or that may explain its call of a tool


@dataclass(frozen=True)
class Attempt:
    """A model's greedy reply to a question."""

    question: Question
    text: str  # without the reasoning, and with any tool calls spelled out
    ended: bool  # by the model's own choice
    tokens: Sequence[Token]
    cached_tokens: int

    @property
    def right(self) -> bool:
        return self.ended and self.question.is_answered_by(self.text)


def ask(model: Model, question: Question, salt: str, logprobs: int | None = None) -> Attempt:
    """Ask a question. It can resume only what was cached under the same `salt`."""
    prompt = encode_chat(
        model.tokenizer, question.messages, tools=question.tools, thinking=question.thinking
    )
    with model.submit(
        prompt.tokens,
        max_tokens=LONG_REPLY_TOKENS if question.thinking or question.tools else SHORT_REPLY_TOKENS,
        temperature=0,
        logprobs=logprobs,
        cache_salt=salt,
    ) as generation:
        tokens = list(generation)
    ended, parser = generation.finish_reason == "stop", ReplyParser(model.tokenizer, prompt)
    deltas = [delta for token in tokens for delta in parser.push(token.id)]
    reply = Reply.join([*deltas, *parser.finish(cut_off=not ended)])
    text = " ".join([reply.content, *map(_spelled, reply.tool_calls)]).strip()
    return Attempt(question, text, ended, tokens, generation.cached_tokens)


def logprob_gap(first: Attempt, second: Attempt) -> float:
    """How far apart two runs put the likeliest tokens, in nats: the median over their positions.

    It stops where they choose differently, which a near tie allows. Both must have tokens.
    """
    gaps = []
    for one, other in zip(first.tokens, second.tokens, strict=False):
        theirs = dict(other.alternatives)
        unlisted = min(theirs.values())  # the most that any other token can have
        gaps.append(
            statistics.fmean(abs(ours - theirs.get(id, unlisted)) for id, ours in one.alternatives)
        )
        if one.id != other.id:
            break
    return statistics.median(gaps)


def _spelled(call: ToolCall) -> str:
    with suppress(ValueError):  # a call that was cut off stays as it is
        return f"{call.name}({json.dumps(json.loads(call.arguments))})"
    return f"{call.name}({call.arguments}"
