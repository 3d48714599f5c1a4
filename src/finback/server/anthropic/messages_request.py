"""The body of an Anthropic Messages request."""

import itertools
import json
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from finback.chat.formats import ChatFormat
from finback.server.anthropic.content import (
    AS_BLOCKS,
    Block,
    Shown,
    Text,
    Thought,
    ToolResult,
    ToolUse,
    Unreadable,
    joined,
)
from finback.server.http.errors import FieldError
from finback.server.protocol.conversation import Conversation, ToolMode, tool_call
from finback.server.protocol.counting import FEW_PARTS, FEW_TOOLS
from finback.server.protocol.fields import Array, Fields, Unsupported
from finback.server.protocol.sampling import GenerationFields
from finback.server.protocol.shapes import (
    AS_THINKING,
    Budget,
    Format,
    Function,
    OutputConfig,
    ThinkingType,
    paragraphs,
)

_TOOL_MODES: MappingProxyType[str, ToolMode] = MappingProxyType(
    {"auto": "auto", "none": "none", "any": "required", "tool": "required"}
)


class _Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Array[Block], AS_BLOCKS] = Field(default_factory=list)
    # Of a system message:
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: OutputConfig = OutputConfig()

    @model_validator(mode="after")
    def _blocks_suit_the_role(self) -> Self:
        if self.role != "system" and self.clear_at != "never":
            raise ValueError("only a system message can have clear_at")
        misplaced = ToolResult if self.role == "assistant" else Thought | ToolUse
        for block in self.content:
            if isinstance(block, misplaced):
                raise ValueError(f"a {self.role} message cannot hold a {block.type} block")
        return self

    def in_chat_shapes(self, chat_format: ChatFormat) -> Iterator[dict[str, Any]]:
        shown = [block for block in self.content if isinstance(block, Shown)]
        if self.role == "assistant":
            thoughts = (block.thinking for block in self.content if isinstance(block, Thought))
            yield {
                "role": "assistant",
                # A stand-in here would teach the model to write one.
                "content": joined(block for block in shown if not isinstance(block, Unreadable)),
                "reasoning_content": "\n\n".join(thoughts),
                "tool_calls": [
                    tool_call(block.id, block.name, block.input)
                    for block in self.content
                    if isinstance(block, ToolUse)
                ],
            }
            return
        yield from (
            block.in_chat_shape() for block in self.content if isinstance(block, ToolResult)
        )
        if shown and self.role == "system" and not chat_format.has_system_turns:
            # DeepSeek's API keeps it in its place in this way.
            yield {
                "role": "user",
                "content": f"<system-reminder>\n{joined(shown)}\n</system-reminder>",
            }
        elif shown:
            yield {"role": self.role, "content": joined(shown)}


class _Tool(Fields):
    type: Literal["custom"] = "custom"  # the others are run or defined by Anthropic's servers
    name: str
    description: str = ""
    input_schema: dict[str, Any] = Field(default_factory=dict)
    input_examples: Array[dict[str, Any]] = Field(default_factory=list)
    strict: bool = False

    def function(self) -> Function:
        examples = (json.dumps(each, ensure_ascii=False) for each in self.input_examples)
        return Function(
            name=self.name,
            description=paragraphs(self.description, *(f"Example: {each}" for each in examples)),
            parameters=self.input_schema,
            strict=self.strict,
        )


class _ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _named(self) -> Self:
        if (self.type == "tool") != (self.name is not None):
            raise ValueError('the type "tool" and a name go together')
        return self


class _Thinking(Fields):
    type: ThinkingType
    budget_tokens: Budget = None
    clear_thinking: bool = True


class MessagesRequest(GenerationFields):
    """The validated body of `POST /v1/messages` and of its `count_tokens`."""

    unsupported: ClassVar[Unsupported] = MappingProxyType(
        {
            **GenerationFields.unsupported,
            "chat_template_kwargs": ({},),
            "compaction": (),
            "container": (),
            "mcp_servers": ([],),
            "n": (1,),
            "output_config.task_budget": (),
            "reasoning": ({},),
            "reasoning_effort": (),
            "response_format": (),
            "resumption": ({"type": "disabled"},),
            "thread": (),
        }
    )
    counterparts: ClassVar[Mapping[str, str]] = MappingProxyType(
        {
            "chat_template_kwargs": "thinking and output_config.effort",
            "reasoning": "thinking and output_config.effort",
            "reasoning_effort": "thinking and output_config.effort",
            "response_format": "output_config.format",
        }
    )

    messages: Array[_Message] = Field(min_length=1)
    system: Annotated[Array[Text], AS_BLOCKS, FEW_PARTS] = Field(default_factory=list)
    tools: Annotated[Array[_Tool], FEW_TOOLS] = Field(default_factory=list)
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    thinking: Annotated[_Thinking | None, AS_THINKING] = None
    output_config: OutputConfig = OutputConfig()
    output_format: Format | None = None  # the older name of output_config.format

    def conversation(self, chat_format: ChatFormat) -> Conversation:
        self._check_newest()
        # The renderer drops Claude Code's billing line, which changes with each request.
        texts = [block.text for block in self.system]
        contents = [texts] if texts and chat_format.has_system_turns else texts
        messages: list[dict[str, Any]] = [{"role": "system", "content": each} for each in contents]
        for message in self._turns():
            messages += message.in_chat_shapes(chat_format)
        if self.messages[-1].role == "assistant":
            messages[-1]["prefix"] = True
        configs = (self.output_config, *(message.output_config for message in self.messages))
        efforts = [config.effort for config in configs if config.effort]
        output_format = self.output_config.format or self.output_format
        return Conversation(
            messages=messages,
            tools=[tool.function() for tool in self.tools],
            tool_mode=_TOOL_MODES[self.tool_choice.type],
            named_tool=self.tool_choice.name,
            parallel_calls=not self.tool_choice.disable_parallel_tool_use,
            thinking=self.thinking.type != "disabled" if self.thinking else None,
            usual_thinking=False,
            effort=efforts[-1] if efforts else None,
            thinking_budget=self.thinking.budget_tokens if self.thinking else None,
            schema=output_format.enforced if output_format else None,
            strict_schema=output_format is None or output_format.strict is not False,
            keep_reasoning=self.thinking is not None and not self.thinking.clear_thinking,
        )

    def _check_newest(self) -> None:
        """Refuse a newest user message that the model cannot read. Earlier ones are history."""
        users = [at for at, message in enumerate(self.messages) if message.role == "user"]
        if not users:
            return
        where, message = f"messages.{users[-1]}", self.messages[users[-1]]
        if "content" not in message.model_fields_set:
            raise FieldError(where, f"{where}: a user message needs content.")
        for block in message.content:
            if isinstance(block, Text) and "text" not in block.model_fields_set:
                raise FieldError(where, f"{where}: a text block needs text.")
            if isinstance(block, Unreadable):
                cause = f"has a block of type {block.kind!r}. This model reads only text."
                raise FieldError(where, f"{where} {cause}")

    def _turns(self) -> Iterator[_Message]:
        """Yield the messages that have not expired, with an assistant's consecutive ones joined."""
        user_messages = [at for at, message in enumerate(self.messages) if message.role == "user"]
        turn_at = max(user_messages, default=0)
        shown = (m for at, m in enumerate(self.messages) if at >= turn_at or m.clear_at == "never")
        for role, run in itertools.groupby(shown, key=lambda message: message.role):
            if role == "assistant":
                blocks = [block for each in run for block in each.content]
                yield _Message.model_construct(role=role, content=blocks)
            else:
                yield from run
