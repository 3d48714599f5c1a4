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


def render(fields: Mapping[str, Any], schema: Mapping[str, Any] | None = None) -> Rendering:
    """Render the conversation in these fields of a Chat Completions request."""
    try:
        body = recipe.ChatCompletionRequest({**fields, "model": _FORMAT})
        request = body.convert(recipe.ConversionOptions())
        conversation = request.conversation
        if schema is not None:
            conversation = _with_schema(conversation, schema)
    except (recipe.ConversionError, OverflowError, TypeError, ValueError) as error:
        cause = str(error).removeprefix("invalid request body: ")
        raise RequestError(f"Cannot render this conversation: {cause}") from None
    rendered = recipe.DeepseekV4Encoding().render_conversation(conversation)
    stage = request.parsing_options.thinking_initial_stage
    return Rendering(
        text=rendered.prompt,
        markers=rendered.special_ranges,
        thinking=stage is not None and stage.starts_in_reasoning(),
        tools=request.parsing_options.parse_tool_calls,
        top_p=round(request.inference_options.top_p or 1.0, 6),  # it comes through an f32
    )


def _with_schema(original: recipe.Conversation, schema: Mapping[str, Any]) -> recipe.Conversation:
    """Return a copy of a conversation that shows the model `schema` as its response format.

    The schema is added after the request's conversion, which has rules of its own for schemas.
    """
    any_object = schema == ANY_OBJECT
    return recipe.Conversation(
        original.messages,
        thinking_mode=original.thinking_mode,
        tools=original.tools,
        reasoning_effort=original.reasoning_effort,
        response_format="json_object" if any_object else "text",
        response_schema=None if any_object else dict(schema),
    )
