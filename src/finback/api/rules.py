"""Reads the `response_format` and `tool_choice` of `Model.chat`, which have OpenAI's shapes."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from finback.chat.history import renderable_tools
from finback.chat.length import Tally
from finback.chat.prompt import Tool
from finback.chat.recipe import ANY_OBJECT
from finback.chat.rules import Rules, described
from finback.chat.schema import Schema
from finback.core.errors import RequestError

ResponseFormat = Mapping[str, Any]
ToolChoice = Literal["auto", "none", "required"] | Mapping[str, Any]


def reply_rules(
    response_format: ResponseFormat | None, tool_choice: ToolChoice | None, tools: Sequence[Tool]
) -> Rules:
    """Return what must be enforced on a reply that is offered `tools`."""
    if response_format is None and tool_choice is None:
        return Rules()
    schema, strict_schema = _answer_schema(response_format)
    named = _named_tool(tool_choice)
    functions = renderable_tools(tools, Tally(None, 1))
    return Rules(schema=schema, strict_schema=strict_schema).with_tools(
        {name: function["parameters"] for name, function in functions.items()},
        {tool["function"]["name"] for tool in tools if tool["function"].get("strict")},
        required=tool_choice == "required",
        named=named,
    )


def _answer_schema(response_format: ResponseFormat | None) -> tuple[Schema | None, bool]:
    """Return the answer's schema, if it has one, and whether all of it must be enforced."""
    match response_format:
        case None | {"type": "text"}:
            return None, False
        case {"type": "json_object"}:
            return ANY_OBJECT, False
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)} as named}:
            return described(schema, named.get("description") or ""), bool(named.get("strict"))
    raise RequestError(
        'response_format must be {"type": "text"}, {"type": "json_object"} or '
        '{"type": "json_schema", "json_schema": {"schema": SCHEMA}}.'
    )


def _named_tool(tool_choice: ToolChoice | None) -> str | None:
    match tool_choice:
        case None | "auto" | "none" | "required":
            return None
        case {"type": "function", "function": {"name": str(name)}}:
            return name
    raise RequestError(
        'tool_choice must be "auto", "none", "required" or '
        '{"type": "function", "function": {"name": NAME}}.'
    )
