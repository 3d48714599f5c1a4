"""What a chat request asks for, in whichever protocol it came."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any, Literal, Self, cast

from finback.chat.length import TokenLimit
from finback.chat.prompt import Message, Prompt, encode_chat
from finback.chat.rules import Rules, ToolChoiceError
from finback.chat.schema import Schema
from finback.chat.tokenizer import Tokenizer
from finback.server.http.errors import FieldError
from finback.server.protocol.shapes import Effort, Function
from finback.server.settings import Defaults

Verbosity = Literal["low", "medium", "high"]
ToolMode = Literal["auto", "none", "required"]

# The model has no control for verbosity, so it is asked.
_VERBOSITY = MappingProxyType(
    {"low": "Keep your answers brief.", "high": "Give thorough, detailed answers."}
)


@dataclass(frozen=True, kw_only=True)
class Conversation:
    """A chat request's messages, tools and demands on the reply, in no protocol's shape."""

    messages: Sequence[Message]  # in the shapes of Chat Completions
    tools: Sequence[Function] = ()
    tool_mode: ToolMode = "auto"
    named_tool: str | None = None  # the tool that must be called
    parallel_calls: bool = True
    thinking: bool | None = None
    usual_thinking: bool | None = None  # the protocol's, if neither request nor server says
    effort: Effort | None = None
    thinking_budget: int | None = None
    schema: Schema | None = None  # the JSON schema of the answer
    strict_schema: bool = True  # if not, what cannot be enforced of it is passed over
    keep_reasoning: bool = False  # show past reasoning even without tools
    verbosity: Verbosity = "medium"

    def with_defaults(self, defaults: Defaults) -> Self:
        """Return the conversation with the server's thinking and effort where it has none.

        A request that gives an effort or a budget has said whether to think.
        """
        thinking, effort = self.thinking, self.effort
        is_unsaid = thinking is None and effort is None and self.thinking_budget is None
        if is_unsaid:
            thinking = defaults.thinking
        if effort is None and (defaults.effort != "none" or (is_unsaid and not thinking)):
            effort = cast(Effort | None, defaults.effort)
        return replace(self, thinking=thinking, effort=effort)

    def prompt(self, tokenizer: Tokenizer, limit: TokenLimit | None = None) -> Prompt:
        """Apply the chat template, and tokenize the result as far as `limit`."""
        messages = list(self.messages)
        if messages and (instruction := _VERBOSITY.get(self.verbosity)):
            turns = (at for at, message in enumerate(messages) if message.get("role") != "system")
            messages.insert(next(turns, len(messages)), {"role": "system", "content": instruction})
        return encode_chat(
            tokenizer,
            messages,
            tools=[tool.as_tool() for tool in self._offered],
            thinking=self.usual_thinking if self.thinking is None else self.thinking,
            effort=self.effort,
            schema=self.schema,
            keep_reasoning=self.keep_reasoning,
            limit=limit,
        )

    def rules(self, regex: str | None = None) -> Rules:
        """Return what structured output must enforce on the reply."""
        rules = Rules(
            schema=self.schema,
            strict_schema=self.strict_schema,
            regex=regex,
            one_call=not self.parallel_calls,
            thinking_budget=self.thinking_budget,
        )
        try:
            rules = rules.with_tools(
                {tool.name: tool.parameters for tool in self._offered},
                {tool.name for tool in self._offered if tool.strict},
                required=self.tool_mode == "required",
                named=self.named_tool,
            )
        except ToolChoiceError as error:
            raise FieldError("tool_choice", str(error)) from None
        rules.check(self.messages)
        return rules

    @property
    def _offered(self) -> Sequence[Function]:
        return () if self.tool_mode == "none" else self.tools


def tool_call(call_id: str, name: str, arguments: object) -> Mapping[str, Any]:
    """Spell a call as an assistant's message holds it in Chat Completions."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
