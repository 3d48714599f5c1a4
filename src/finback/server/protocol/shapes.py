"""The objects that the chat protocols spell alike: a function, and an answer's form and effort."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BeforeValidator,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from finback.chat.formats import EFFORT_NUMBERS
from finback.chat.recipe import ANY_OBJECT
from finback.chat.rules import described
from finback.chat.schema import Schema
from finback.server.protocol.fields import NO_LIMIT, Fields

_Level = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ThinkingType = Literal["enabled", "adaptive", "between_tools", "disabled"]
Budget = Annotated[Annotated[int, Field(ge=0)] | None, NO_LIMIT]


def _as_effort(given: object, validate: ValidatorFunctionWrapHandler) -> object:
    """Validate an effort. Pydantic would report a fault for each member of the union."""
    try:
        return validate(given)
    except ValidationError:
        levels = ", ".join(map(repr, get_args(_Level)))
        raise ValueError(f"Input should be {levels} or, for V4.1, 1 to 100") from None


Effort = Annotated[
    _Level | Annotated[int, Field(ge=EFFORT_NUMBERS[0], le=EFFORT_NUMBERS[-1])],
    WrapValidator(_as_effort),
]


def _as_thinking(given: object) -> object:
    if isinstance(given, bool):
        return {"type": "enabled" if given else "disabled"}
    return given


def _as_reasoning(given: object) -> object:
    if isinstance(given, bool):
        return {"enabled": given}
    return {"effort": given} if isinstance(given, str | int) else given


AS_THINKING = BeforeValidator(_as_thinking)
"""Reads true or false as short for a `thinking` object."""

AS_REASONING = BeforeValidator(_as_reasoning)
"""Reads true, false or an effort as short for a `reasoning` object."""


class Function(Fields):
    """A tool that the model may call, with the JSON schema of its parameters."""

    name: str
    description: str = ""
    parameters: dict[str, Any] = Field(default_factory=dict)
    strict: bool = False

    def as_tool(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description}
        return {"type": "function", "function": {**function, "parameters": self.parameters}}


class Format(Fields):
    """The format that a request demands of the answer: text, any JSON object or a schema."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] | None = Field(default=None, alias="schema")
    description: str = ""
    strict: bool | None = None  # OpenAI's default is false, and Anthropic's formats are strict

    @model_validator(mode="after")
    def _has_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('the type "json_schema" and a schema go together')
        return self

    @property
    def enforced(self) -> Schema | None:
        """The JSON schema that the answer must fit, or None for free text."""
        if self.json_schema is None:
            return ANY_OBJECT if self.type == "json_object" else None
        return described(self.json_schema, self.description)


class Reasoning(Fields):
    """The `reasoning` object, with OpenAI's `effort` and the switches that OpenRouter adds."""

    effort: Effort | None = None
    enabled: bool | None = None
    max_tokens: Budget = None

    @property
    def thinking(self) -> bool | None:
        """Whether to think, or None if that is left to the effort."""
        return None if self.enabled and self.effort == "none" else self.enabled


class OutputConfig(Fields):
    """Anthropic's `output_config`: how hard to think, and the answer's format."""

    effort: Effort | None = None
    format: Format | None = None


def paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
