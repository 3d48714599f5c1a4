"""What a chat request asks for, in whichever protocol it came."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Literal

from finback.chat.constraint import Rules
from finback.chat.length import TokenLimit
from finback.chat.prompt import Message, Prompt, encode_chat
from finback.chat.schema import Schema
from finback.chat.tokenizer import Tokenizer
from finback.core.errors import RequestError
from finback.server.http.errors import FieldError
from finback.server.protocol.shapes import Effort, Function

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
    effort: Effort | None = None
    thinking_budget: int | None = None
    schema: Schema | None = None  # the JSON schema of the answer
    strict_schema: bool = True  # if not, what cannot be enforced of it is passed over
    keep_reasoning: bool = False  # show past reasoning even without tools
    verbosity: Verbosity = "medium"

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
            thinking=self.thinking,
            effort=self.effort,
            schema=self.schema,
            keep_reasoning=self.keep_reasoning,
            limit=limit,
        )

    def rules(self) -> Rules:
        """Return what structured output must enforce on the reply."""
        callable_tools = [tool for tool in self._offered if self.named_tool in (None, tool.name)]
        must_call = self.tool_mode == "required" or self.named_tool is not None
        if must_call and not callable_tools:
            wanted = "a tool" if self.named_tool is None else repr(self.named_tool)
            raise FieldError("tool_choice", f"tool_choice asks for {wanted}, which tools lacks.")
        if (must_call or self.schema is not None) and self.messages[-1].get("prefix"):
            raise RequestError(
                "A message that is being continued cannot be held to a format or a tool_choice."
            )
        return Rules(
            schema=self.schema,
            strict_schema=self.strict_schema,
            tools={tool.name: tool.parameters for tool in callable_tools},
            strict=frozenset(tool.name for tool in callable_tools if tool.strict),
            must_call=must_call,
            one_call=self.named_tool is not None or not self.parallel_calls,
            thinking_budget=self.thinking_budget,
        )

    @property
    def _offered(self) -> Sequence[Function]:
        return () if self.tool_mode == "none" else self.tools


def tool_call(call_id: str, name: str, arguments: object) -> Mapping[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
