"""A conversation, in OpenAI's message shapes, as the token ids that the model continues.

Only markers that the template writes become marker ids. The same spelling inside a message or a
tool result is ordinary text, so nothing that a user or a tool says can open a turn.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import pairwise
from typing import Any

from finback.chat.outline import Passage, Section, outline
from finback.chat.recipe import Rendering, render
from finback.chat.tokenizer import Tokenizer
from finback.core.errors import RequestError

Message = Mapping[str, Any]
Tool = Mapping[str, Any]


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
    effort: str | None = None,
    schema: Mapping[str, Any] | None = None,
) -> Prompt:
    """Apply DeepSeek's chat template to a conversation, and tokenize the result.

    `effort` is "low", "high" (the default) or "max", or one of OpenAI's levels.

    Thinking is on unless `thinking` is False, or it is None and `effort` is "none". The model is
    shown `schema` as the format of its answer; `constraint.py` is what enforces it.
    """
    if isinstance(messages, str) or not isinstance(messages, Sequence):
        raise RequestError('messages must be a list, such as [{"role": "user", "content": "Hi"}].')
    fields: dict[str, Any] = {
        "messages": list(_in_call_order(_normalised(messages))),
        "tools": [_without_strict(tool) for tool in tools] if tools else None,
        "reasoning_effort": effort,
    }
    if thinking is not None:
        fields["thinking"] = {"type": "enabled" if thinking else "disabled"}
    rendering = render(fields, schema)
    tokens, passages = _encode(tokenizer, rendering)
    sections = outline(passages, partial(tokenizer.encode, markers=False))
    functions = _objects([tool.get("function") for tool in _objects(fields["tools"])])
    schemas = {function["name"]: function.get("parameters") for function in functions}
    return Prompt(tokens, rendering.thinking, rendering.tools, rendering.top_p, sections, schemas)


def _encode(tokenizer: Tokenizer, rendering: Rendering) -> tuple[list[int], list[Passage]]:
    """Tokenize a rendering, and cut it into passages at its markers.

    A rendering opens with a marker, so the passages cover all of it.
    """
    text, markers = rendering.text, rendering.markers
    tokens: list[int] = []
    passages = []
    encode = cache(partial(tokenizer.encode, markers=False))  # most passages are the same few tags
    for (start, end), (following, _) in pairwise([*markers, (len(text), len(text))]):
        spelling, plain, position = text[start:end], text[end:following], len(tokens)
        marker = tokenizer.marker_id(spelling)
        if marker is None:
            raise RequestError(
                f"This conversation needs the marker {spelling}, "
                "which the model's vocabulary lacks."
            )
        tokens += [marker, *encode(plain)]
        passages.append(Passage(spelling, plain, position, len(tokens)))
    return tokens, passages


def _without_strict(tool: Tool) -> Tool:
    """Drop a tool's `strict` flag.

    The prompt never shows it, and the renderer has rules of its own for strict tools.
    """
    function = tool.get("function") if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping):
        return tool
    return {**tool, "function": {key: function[key] for key in function if key != "strict"}}


def _normalised(messages: Sequence[Message]) -> Iterator[dict[str, Any]]:
    """Respell what clients commonly send and DeepSeek's renderer would refuse or misread."""
    for index, original in enumerate(messages):
        if not isinstance(original, Mapping):
            raise RequestError(f"messages[{index}] must be an object with a role and content.")
        message = dict(original)
        for part in _objects(message.get("content")):
            if part.get("type", "text") != "text":
                raise RequestError(
                    f"messages[{index}] has a part of type {part['type']!r}. "
                    "This model reads only text."
                )
        if message.get("function_call"):
            raise RequestError(f"messages[{index}].function_call is obsolete. Use tool_calls.")
        if message.get("audio"):
            raise RequestError(f"messages[{index}] has audio. This model reads only text.")
        if message.get("role") == "developer":
            message["role"] = "system"
        if message.get("role") == "assistant":
            if message.get("content") is None:
                message["content"] = message.get("refusal") or ""
            if message.get("reasoning_content") is None:
                message["reasoning_content"] = message.get("reasoning")
            if message.get("tool_calls") == []:
                del message["tool_calls"]
            elif isinstance(calls := message.get("tool_calls"), list | tuple):
                message["tool_calls"] = [_with_arguments(call) for call in calls]
        yield message


def _with_arguments(call: object) -> object:
    """Replace a call's empty arguments by `{}`.

    The renderer would show an empty string as one argument, named `arguments`.
    """
    match call:
        case {"function": {"arguments": "", **function}, **rest}:
            return {**rest, "function": {**function, "arguments": "{}"}}
    return call


def _in_call_order(messages: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Rename a turn's call ids, which the prompt never shows, if they are not ascending.

    The renderer sorts calls by id, which would show the model a turn that it did not write.
    """
    renamed: dict[str, str] = {}
    for message in messages:
        if calls := _objects(message.get("tool_calls")):
            ids = [call["id"] for call in calls if isinstance(call.get("id"), str)]
            renamed = {}
            if len(ids) == len(message["tool_calls"]) and ids != sorted(ids):
                renamed = {old: f"{position:06}-{old}" for position, old in enumerate(ids)}
                message["tool_calls"] = [{**call, "id": renamed[call["id"]]} for call in calls]
        elif isinstance(answered := message.get("tool_call_id"), str):
            message["tool_call_id"] = renamed.get(answered, answered)
        yield message


def _objects(value: object) -> list[Mapping[str, Any]]:
    """Return the JSON objects in a list. Any other shape is left for the renderer to refuse."""
    if not isinstance(value, list | tuple):
        return []
    return [item for item in value if isinstance(item, Mapping)]
