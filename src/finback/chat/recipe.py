"""The only importer of `deepseek-recipe`, DeepSeek's own implementation of its chat template.

Only its renderer and its BPE encoder are used. Its reply parser drops the text after a stray
marker and can emit invalid JSON, and its request conversion overrides a client's sampling values.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

import deepseek_recipe as recipe

from finback.chat.formats import ChatFormat
from finback.chat.markup import DSML
from finback.chat.outline import EFFORT_HEADING, USER
from finback.core.config import V4, V41
from finback.core.errors import RequestError

# The library's name for each format's model, and its renderer. V4 Flash shares V4 Pro's.
_MODELS: Mapping[str, tuple[str, type[recipe.DeepseekV4Encoding | recipe.DeepseekV41Encoding]]] = (
    MappingProxyType(
        {
            V4: ("DeepSeek-V4-Pro", recipe.DeepseekV4Encoding),
            V41: ("DeepSeek-V4.1-Flash", recipe.DeepseekV41Encoding),
        }
    )
)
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


class _Text(NamedTuple):
    """A prompt's text, and the slices of it that the template wrote as markers."""

    text: str
    markers: list[tuple[int, int]]

    def first(self, marker: str) -> int:
        return next(start for start, end in self.markers if self.text[start:end] == marker)

    def spliced(self, start: int, end: int, plain: str) -> "_Text":
        """Return the text with `plain` in place of a slice, and without the slice's markers."""
        shift = len(plain) - (end - start)
        before = [(first, last) for first, last in self.markers if last <= start]
        after = [(first + shift, last + shift) for first, last in self.markers if first >= end]
        return _Text(self.text[:start] + plain + self.text[end:], before + after)


def load_encoder(tokenizer_json: str) -> Callable[[str], list[int]]:
    """Return the `encode` function of a `tokenizer.json`. It releases the GIL while it works."""
    return recipe.Tokenizer.from_str(tokenizer_json).encode


def render(
    chat_format: ChatFormat,
    fields: Mapping[str, Any],
    tools: Mapping[str, Mapping[str, Any]],
    schema: Mapping[str, Any] | None = None,
    *,
    effort: str | int | None = None,
    keep_reasoning: bool = False,
) -> Rendering:
    """Render the conversation in these fields of a Chat Completions request.

    The tools and the schema are added after the request's conversion, which refuses many names
    and schemas that the template shows well. `keep_reasoning` shows past reasoning without tools.
    """
    model, _ = _MODELS[chat_format.architecture]
    level = "high" if isinstance(effort, int) else effort  # the library takes no number
    try:
        offered = [{"type": "function", "function": {"name": _STAND_IN}}] if tools else None
        body = {**fields, "reasoning_effort": level, "tools": offered, "model": model}
        request = recipe.ChatCompletionRequest(body).convert(recipe.ConversionOptions())
        conversation = request.conversation
        definitions = [
            recipe.ToolDefinition(name, tool["description"], _in_range(tool["parameters"]))
            for name, tool in tools.items()
        ]
        if keep_reasoning and conversation.thinking_mode and not tools:
            prompt = _with_reasoning(chat_format, conversation, schema)
        else:
            prompt = _text(chat_format, conversation, definitions, schema)
    except (recipe.ConversionError, OverflowError, TypeError, ValueError) as error:
        cause = str(error).removeprefix("invalid request body: ")
        raise RequestError(f"Cannot render this conversation: {cause}") from None
    if isinstance(effort, int) and conversation.thinking_mode:
        prompt = _with_effort(prompt, effort)
    stage = request.parsing_options.thinking_initial_stage
    return Rendering(
        text=prompt.text,
        markers=prompt.markers,
        thinking=stage is not None and stage.starts_in_reasoning(),
        tools=request.parsing_options.parse_tool_calls,
        top_p=round(request.inference_options.top_p or 1.0, 6),  # it comes through an f32
    )


def _text(
    chat_format: ChatFormat,
    original: recipe.Conversation,
    tools: list[recipe.ToolDefinition],
    schema: Mapping[str, Any] | None,
) -> _Text:
    """Render a conversation with these tools and this response format."""
    any_object = schema == ANY_OBJECT
    conversation = recipe.Conversation(
        original.messages,
        thinking_mode=original.thinking_mode,
        tools=tools,
        reasoning_effort=original.reasoning_effort,
        response_format="json_object" if any_object else "text",
        response_schema=None if any_object else _in_range(schema),
    )
    _, renderer = _MODELS[chat_format.architecture]
    rendered = renderer().render_conversation(conversation)
    return _Text(rendered.prompt, rendered.special_ranges)


def _with_reasoning(
    chat_format: ChatFormat, conversation: recipe.Conversation, schema: Mapping[str, Any] | None
) -> _Text:
    """Render with a tool, for which the template keeps past reasoning, and cut the tool out."""
    tools = [recipe.ToolDefinition(_STAND_IN, "", {})]
    sample = recipe.Conversation([recipe.UserMessage("")])
    plain, with_tool = _text(chat_format, sample, [], None), _text(chat_format, sample, tools, None)
    # In the sample, the tools come just before the turn. Anywhere, they hold the first DSML.
    lead = with_tool.first(DSML) - plain.first(USER)
    prompt = _text(chat_format, conversation, tools, schema)
    start = prompt.first(DSML) - lead
    return prompt.spliced(start, start + len(with_tool.text) - len(plain.text), "")


def _with_effort(prompt: _Text, effort: int) -> _Text:
    """Replace the number in the effort's line, which is the first text of a thinking prompt."""
    start = prompt.text.index(f"{EFFORT_HEADING} ") + len(EFFORT_HEADING) + 1
    return prompt.spliced(start, prompt.text.index(" ", start), str(effort))


def _in_range(value: object) -> Any:
    """Return a JSON value with the integers that the renderer cannot hold as floats."""
    if isinstance(value, Mapping):
        return {key: _in_range(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_in_range(item) for item in value]
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        return float(value)
    return value
