"""What a request demands of its reply, whether it came over HTTP or through `Model.chat`."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from finback.chat.history import Message
from finback.chat.schema import Schema
from finback.core.errors import RequestError


class ToolChoiceError(RequestError):
    """A request's `tool_choice` demands a call that none of its tools can answer."""


@dataclass(frozen=True, kw_only=True)
class Rules:
    """What structured output must enforce: a schema or pattern, tool calls or a thinking budget."""

    schema: Schema | None = None  # the content must be JSON that fits this
    strict_schema: bool = True  # if not, what cannot be enforced of `schema` is passed over
    regex: str | None = None  # the content must match this as a whole; not with a schema or tools
    tools: Mapping[str, Schema] = field(default_factory=dict)  # each callable tool's parameters
    strict: frozenset[str] = frozenset()  # the tools whose arguments must fit
    must_call: bool = False
    one_call: bool = False
    thinking_budget: int | None = None  # the most tokens of reasoning

    def with_tools(
        self,
        offered: Mapping[str, Schema],
        strict: Collection[str],
        *,
        required: bool,
        named: str | None,
    ) -> Self:
        """Add the `offered` tools, of which a call may be `required`, or just one be `named`."""
        tools = {name: schema for name, schema in offered.items() if named in (None, name)}
        must_call = required or named is not None
        if must_call and not tools:
            wanted = "a tool" if named is None else repr(named)
            raise ToolChoiceError(f"tool_choice asks for {wanted}, which tools lacks.")
        return replace(
            self,
            tools=tools,
            strict=frozenset(tools.keys() & strict),
            must_call=must_call,
            one_call=self.one_call or named is not None,
        )

    def check(self, messages: Sequence[Message]) -> None:
        """Refuse rules that conflict with each other, or with a last message to be continued."""
        if self.regex is not None and (self.schema is not None or self.tools):
            raise RequestError(
                "A regular expression or a list of choices cannot go with a format or with tools."
            )
        has_format = self.schema is not None or self.regex is not None
        if (self.must_call or has_format) and messages[-1].get("prefix"):
            raise RequestError(
                "A message that is being continued cannot be held to a format or a tool_choice."
            )


def described(schema: Schema, description: str) -> Schema:
    """Put a response format's description into its schema, since the prompt shows only that."""
    if not description:
        return schema
    own = schema.get("description")
    both = f"{description}\n\n{own}" if own and isinstance(own, str) else description
    return {**schema, "description": both}
