"""The kinds of tool in a Responses request, as the plain functions that the model knows."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Literal

from pydantic import Field

from finback.server.protocol.fields import Array, Fields
from finback.server.protocol.shapes import Function, paragraphs

CUSTOM_ARGUMENT = "input"
"""The one string parameter of the function that stands for a custom (free text) tool."""


class _FunctionTool(Function):
    type: Literal["function"]

    def function(self) -> Function:
        return self


class _CustomFormat(Fields):
    type: Literal["text", "grammar"]
    definition: str = ""


class _CustomTool(Fields):
    type: Literal["custom"]
    name: str
    description: str = ""
    format: _CustomFormat = _CustomFormat(type="text")

    def function(self) -> Function:
        text = {"type": "string"}
        if self.format.type == "grammar":
            text["description"] = f"Must match this grammar:\n{self.format.definition}"
        schema = {
            "type": "object",
            "properties": {CUSTOM_ARGUMENT: text},
            "required": [CUSTOM_ARGUMENT],
        }
        return Function(name=self.name, description=self.description, parameters=schema)


class _Namespace(Fields):
    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: Array[Annotated[_FunctionTool | _CustomTool, Field(discriminator="type")]]

    def members(self) -> Iterator[_FunctionTool | _CustomTool]:
        """Yield the namespace's tools.

        The prompt has no groups, so the first tool carries the namespace's description.
        """
        for first in self.tools[:1]:
            description = paragraphs(self.description, first.description)
            yield first.model_copy(update={"description": description})
        yield from self.tools[1:]


class _BuiltIn(Fields):
    """A tool that OpenAI's servers define, which is left out of the prompt.

    Codex offers these unasked, so they are not refused.
    """

    type: Literal[
        "apply_patch",
        "image_generation",
        "local_shell",
        "shell",
        "tool_search",
        "web_search",
        "web_search_2025_08_26",
        "web_search_preview",
        "web_search_preview_2025_03_11",
    ]


Tool = Annotated[_FunctionTool | _CustomTool | _Namespace | _BuiltIn, Field(discriminator="type")]


def full_name(namespace: str | None, name: str) -> str:
    return name if namespace is None else f"{namespace}__{name}"


def functions(tools: Iterable[Tool]) -> list[Function]:
    return [
        tool.function().model_copy(update={"name": full_name(group, tool.name)})
        for group, tool in _flattened(tools)
    ]


def call_heads(tools: Iterable[Tool]) -> dict[str, dict[str, str]]:
    """Map each tool name that the model sees to the type, name and namespace of its calls."""
    return {
        full_name(group, tool.name): {
            "type": "custom_tool_call" if tool.type == "custom" else "function_call",
            "name": tool.name,
            **({} if group is None else {"namespace": group}),
        }
        for group, tool in _flattened(tools)
    }


def _flattened(tools: Iterable[Tool]) -> Iterator[tuple[str | None, _FunctionTool | _CustomTool]]:
    for tool in tools:
        if isinstance(tool, _Namespace):
            yield from ((tool.name, member) for member in tool.members())
        elif not isinstance(tool, _BuiltIn):
            yield None, tool
