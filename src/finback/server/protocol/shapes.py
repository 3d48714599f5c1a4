"""The objects that the chat protocols spell alike: a function, and an answer's form and effort."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from finback.chat.grammar import Schema
from finback.chat.recipe import ANY_OBJECT
from finback.server.protocol.fields import Fields

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Function(Fields):
    """A tool that the model may call, with the JSON schema of its parameters."""

    name: str
    description: str = ""
    parameters: dict[str, Any] = Field(default_factory=dict)
    strict: bool = False

    def as_tool(self) -> dict[str, Any]:
        function: dict[str, Any] = {"name": self.name, "description": self.description}
        if self.parameters:  # the renderer refuses `{}`, which clients send for none
            function["parameters"] = self.parameters
        return {"type": "function", "function": function}


class Format(Fields):
    """The format that a request demands of the answer: text, any JSON object or a schema."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] | None = Field(default=None, alias="schema")
    description: str = ""

    @model_validator(mode="after")
    def _has_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('the type "json_schema" and a schema go together')
        return self

    @property
    def enforced(self) -> Schema | None:
        """The JSON schema that the answer must fit, or None for free text.

        The prompt shows only the schema, so the format's description goes inside it.
        """
        if self.json_schema is None:
            return ANY_OBJECT if self.type == "json_object" else None
        if not self.description:
            return self.json_schema
        own = str(self.json_schema.get("description") or "")
        return {**self.json_schema, "description": paragraphs(self.description, own)}


class OutputConfig(Fields):
    effort: Effort | None = None
    format: Format | None = None


def paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
