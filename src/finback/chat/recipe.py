"""The one door to `deepseek-recipe`, DeepSeek's own implementation of its prompt format.

Only its renderer and its BPE encoder are used. Its reply parser drops the text after a stray
marker and can emit invalid JSON, and its request conversion overrides a client's sampling values.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import deepseek_recipe as recipe

from finback.core.errors import RequestError

_FORMAT = "DeepSeek-V4-Pro"  # Flash shares this format; "V4.1-Flash" is another model's


@dataclass(frozen=True)
class Rendering:
    text: str
    markers: list[tuple[int, int]]  # the slices of `text` that the template wrote as markers
    thinking: bool  # the text ends inside the model's reasoning
    tools: bool
    top_p: float


def load_encoder(tokenizer_json: str) -> Callable[[str], list[int]]:
    """The function that it returns releases the GIL while it works."""
    return recipe.Tokenizer.from_str(tokenizer_json).encode


def render(fields: Mapping[str, Any]) -> Rendering:
    """Render the conversation in these fields of a Chat Completions request."""
    try:
        body = recipe.ChatCompletionRequest({**fields, "model": _FORMAT})
        request = body.convert(recipe.ConversionOptions())
    except (recipe.ConversionError, OverflowError, TypeError, ValueError) as error:
        cause = str(error).removeprefix("invalid request body: ")
        raise RequestError(f"Cannot render this conversation: {cause}") from None
    rendered = recipe.DeepseekV4Encoding().render_conversation(request.conversation)
    stage = request.parsing_options.thinking_initial_stage
    return Rendering(
        text=rendered.prompt,
        markers=rendered.special_ranges,
        thinking=stage is not None and stage.starts_in_reasoning(),
        tools=request.parsing_options.parse_tool_calls,
        top_p=round(request.inference_options.top_p or 1.0, 6),  # it comes through an f32
    )
