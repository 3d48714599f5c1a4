"""A conversation, in OpenAI's message shapes, as the token ids that the model continues.

Only markers that the template writes become marker ids. The same spelling inside a message or a
tool result is ordinary text, so nothing that a user or a tool says can open a turn.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any

from finback.chat.history import Message as Message
from finback.chat.history import Tool as Tool
from finback.chat.history import renderable_messages, renderable_tools
from finback.chat.length import Tally, TokenLimit
from finback.chat.outline import Passage, Section, outline
from finback.chat.recipe import Rendering, render
from finback.chat.tokenizer import Tokenizer
from finback.core.errors import RequestError


@dataclass(frozen=True)
class Prompt:
    """A conversation after the chat template: its token ids, and how to read the reply."""

    tokens: list[int] = field(repr=False)
    thinking: bool  # the reply starts as reasoning
    tools: bool  # the reply may call tools
    top_p: float = 1.0  # DeepSeek's default for this kind of request
    outline: Sequence[Section] = field(default=(), repr=False)
    # Each tool's parameters, by the name that the model sees. They settle slips in its markup.
    schemas: Mapping[str, Any] = field(default_factory=dict, repr=False)


def encode_chat(
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    *,
    tools: Sequence[Tool] | None = None,
    thinking: bool | None = None,
    effort: str | int | None = None,
    schema: Mapping[str, Any] | None = None,
    keep_reasoning: bool = False,
    limit: TokenLimit | None = None,
) -> Prompt:
    """Apply DeepSeek's chat template to a conversation, and tokenize the result.

    `effort` is "low", "high" (the default) or "max", or one of OpenAI's levels. V4.1 also takes
    a number from 1 to 100.

    Thinking is on unless `thinking` is False, or it is None and `effort` is "none". The model is
    shown `schema` as the format of its answer; `constraint.py` is what enforces it.

    Past reasoning is shown only with tools or `keep_reasoning`. At `limit`, the work stops with a
    `ContextLengthError`.
    """
    tokenizer.format.check_effort(effort)
    tally = Tally(limit, tokenizer.longest_token)
    fields: dict[str, Any] = {"messages": renderable_messages(messages, tally)}
    if thinking is not None:
        fields["thinking"] = {"type": "enabled" if thinking else "disabled"}
    functions = renderable_tools(tools or (), tally)
    tally.add_value(schema)
    rendering = render(
        tokenizer.format, fields, functions, schema, effort=effort, keep_reasoning=keep_reasoning
    )
    tokens, passages = _encode(tokenizer, rendering, limit)
    sections = outline(passages, partial(tokenizer.encode, markers=False))
    schemas = {name: function["parameters"] or None for name, function in functions.items()}
    return Prompt(tokens, rendering.thinking, rendering.tools, rendering.top_p, sections, schemas)


def _encode(
    tokenizer: Tokenizer, rendering: Rendering, limit: TokenLimit | None
) -> tuple[list[int], list[Passage]]:
    """Tokenize a rendering, and cut it into passages at its markers.

    A rendering opens with a marker, so the passages cover all of it.
    """
    text, markers = rendering.text, rendering.markers
    tokens: list[int] = []
    passages = []
    encoded: dict[str, list[int]] = {}  # most passages are the same few tags
    neighbours = pairwise([*markers, (len(text), len(text))])
    plains = [text[end:following] for (_, end), (following, _) in neighbours]
    if limit is not None:
        limit.check_sample(plains, partial(tokenizer.encode, markers=False))
    for (start, end), plain in zip(markers, plains, strict=True):
        spelling, position = text[start:end], len(tokens)
        marker = tokenizer.marker_id(spelling)
        if marker is None:
            raise RequestError(
                f"This conversation needs the marker {spelling}, "
                "which the model's vocabulary lacks."
            )
        if plain not in encoded:
            encoded[plain] = tokenizer.encode_within(plain, limit, markers=False, before=position)
        tokens += [marker, *encoded[plain]]
        if limit is not None:
            limit.check(len(tokens))
        passages.append(Passage(spelling, plain, position, len(tokens)))
    return tokens, passages
