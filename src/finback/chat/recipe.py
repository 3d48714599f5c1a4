"""The only importer of `deepseek-recipe`, DeepSeek's own implementation of its chat template.

Only its renderer and its BPE encoder are used. Its reply parser drops the text after a stray
marker and can emit invalid JSON, and its request conversion overrides a client's sampling values.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import deepseek_recipe as recipe

from finback.core.errors import RequestError

_FORMAT = "DeepSeek-V4-Pro"  # Flash shares this format; "V4.1-Flash" is another model's
_STAND_IN = "tool"

ANY_OBJECT: Mapping[str, Any] = MappingProxyType({"type": "object"})
"""The schema of OpenAI's `json_object`, for which the prompt has a wording of its own."""


@dataclass(frozen=True)
class Rendering:
    """A conversation as the text that the chat template makes of it."""

    text: str
    markers: list[tuple[int, int]]  # the slices of `text` that the template wrote as markers
    thinking: bool  # the text ends inside the model's reasoning
    tools: bool
    top_p: float


def load_encoder(tokenizer_json: str) -> Callable[[str], list[int]]:
    """Return the `encode` function of a `tokenizer.json`. It releases the GIL while it works."""
    return recipe.Tokenizer.from_str(tokenizer_json).encode


def render(
    fields: Mapping[str, Any],
    tools: Mapping[str, Mapping[str, Any]],
    schema: Mapping[str, Any] | None = None,
    *,
    keep_reasoning: bool = False,
) -> Rendering:
    """Render the conversation in these fields of a Chat Completions request.

    The tools and the schema are added after the request's conversion, which refuses many names
    and schemas that the template shows well. `keep_reasoning` shows past reasoning without tools.
    """
    try:
        offered = [{"type": "function", "function": {"name": _STAND_IN}}] if tools else None
        body = recipe.ChatCompletionRequest({**fields, "tools": offered, "model": _FORMAT})
        request = body.convert(recipe.ConversionOptions())
        definitions = [
            recipe.ToolDefinition(name, tool["description"], _in_range(tool["parameters"]))
            for name, tool in tools.items()
        ]
        if keep_reasoning and not tools:
            text, markers = _with_reasoning(request.conversation, schema)
        else:
            text, markers = _text(request.conversation, definitions, schema)
    except (recipe.ConversionError, OverflowError, TypeError, ValueError) as error:
        cause = str(error).removeprefix("invalid request body: ")
        raise RequestError(f"Cannot render this conversation: {cause}") from None
    stage = request.parsing_options.thinking_initial_stage
    return Rendering(
        text=text,
        markers=markers,
        thinking=stage is not None and stage.starts_in_reasoning(),
        tools=request.parsing_options.parse_tool_calls,
        top_p=round(request.inference_options.top_p or 1.0, 6),  # it comes through an f32
    )


def _text(
    original: recipe.Conversation,
    tools: list[recipe.ToolDefinition],
    schema: Mapping[str, Any] | None,
) -> tuple[str, list[tuple[int, int]]]:
    """Return the text and the markers of a conversation with these tools and response format."""
    any_object = schema == ANY_OBJECT
    conversation = recipe.Conversation(
        original.messages,
        thinking_mode=original.thinking_mode,
        tools=tools,
        reasoning_effort=original.reasoning_effort,
        response_format="json_object" if any_object else "text",
        response_schema=None if any_object else _in_range(schema),
    )
    rendered = recipe.DeepseekV4Encoding().render_conversation(conversation)
    return rendered.prompt, rendered.special_ranges


def _with_reasoning(
    conversation: recipe.Conversation, schema: Mapping[str, Any] | None
) -> tuple[str, list[tuple[int, int]]]:
    """Render with a tool, for which the template keeps past reasoning, and cut the tool out."""
    tools = [recipe.ToolDefinition(_STAND_IN, "", {})]
    sample = recipe.Conversation([recipe.UserMessage("")], thinking_mode=False)
    plain, _ = _text(sample, [], None)
    with_tool, sample_markers = _text(sample, tools, None)
    # The tools come straight after the sample's first marker, and hold its second.
    lead, length = sample_markers[1][0] - sample_markers[0][1], len(with_tool) - len(plain)
    text, markers = _text(conversation, tools, schema)
    start = markers[1][0] - lead
    later = [(first - length, last - length) for first, last in markers if first >= start + length]
    return text[:start] + text[start + length :], [markers[0], *later]


def _in_range(value: object) -> Any:
    """Return a JSON value with the integers that the renderer cannot hold as floats."""
    if isinstance(value, Mapping):
        return {key: _in_range(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_in_range(item) for item in value]
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        return float(value)
    return value
