"""The body of an Anthropic Messages request."""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from finback.server.protocol.conversation import UNREADABLE, Conversation, ToolMode, tool_call
from finback.server.protocol.fields import Fields, Unsupported, if_text
from finback.server.protocol.sampling import GenerationFields
from finback.server.protocol.shapes import Format, Function, OutputConfig, paragraphs

_TOOL_MODES: MappingProxyType[str, ToolMode] = MappingProxyType(
    {"auto": "auto", "none": "none", "any": "required", "tool": "required"}
)

_AS_BLOCKS = if_text(lambda text: [{"type": "text", "text": text}])


class _Text(Fields):
    type: Literal["text"]
    text: str


class _Thought(Fields):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class _ToolUse(Fields):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class _ToolReference(Fields):
    type: Literal["tool_reference"]
    text: str = Field(alias="tool_name")


class _Attachment(Fields):
    type: Literal["image", "document"]
    text: ClassVar[str] = UNREADABLE


class _ToolResult(Fields):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[
        list[Annotated[_Text | _ToolReference | _Attachment, Field(discriminator="type")]],
        _AS_BLOCKS,
    ] = Field(default_factory=list)
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"

    def in_chat_shape(self) -> dict[str, Any]:
        text = _joined(part.text for part in self.content)
        if self.is_error or self.status == "failed":  # the prompt has no other way to say so
            text = f"Error: {text}"
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": text}


class _Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        list[Annotated[_Text | _Thought | _ToolUse | _ToolResult, Field(discriminator="type")]],
        _AS_BLOCKS,
    ] = Field(default_factory=list)
    # Of a system message:
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: OutputConfig = OutputConfig()

    @model_validator(mode="after")
    def _blocks_suit_the_role(self) -> Self:
        if self.role != "system" and "content" not in self.model_fields_set:
            raise ValueError(f"a {self.role} message needs content")
        if self.role != "system" and self.clear_at != "never":
            raise ValueError("only a system message can have clear_at")
        misplaced = _ToolResult if self.role == "assistant" else _Thought | _ToolUse
        for block in self.content:
            if isinstance(block, misplaced):
                raise ValueError(f"a {self.role} message cannot hold a {block.type} block")
        return self

    def in_chat_shapes(self) -> Iterator[dict[str, Any]]:
        texts = [block.text for block in self.content if isinstance(block, _Text)]
        if self.role == "assistant":
            thoughts = (block.thinking for block in self.content if isinstance(block, _Thought))
            yield {
                "role": "assistant",
                "content": _joined(texts),
                "reasoning_content": _joined(thoughts),
                "tool_calls": [
                    tool_call(block.id, block.name, json.dumps(block.input, ensure_ascii=False))
                    for block in self.content
                    if isinstance(block, _ToolUse)
                ],
            }
            return
        yield from (
            block.in_chat_shape() for block in self.content if isinstance(block, _ToolResult)
        )
        if texts and self.role == "system":  # kept in its place, as DeepSeek's API does
            texts = [f"<system-reminder>\n{_joined(texts)}\n</system-reminder>"]
        if texts:
            yield {"role": "user", "content": _joined(texts)}


class _Tool(Fields):
    type: Literal["custom"] = "custom"  # the others are run or defined by Anthropic's servers
    name: str
    description: str = ""
    input_schema: dict[str, Any]
    input_examples: list[dict[str, Any]] = Field(default_factory=list)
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
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(default=None, ge=0)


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

    messages: list[_Message] = Field(min_length=1)
    system: Annotated[list[_Text], _AS_BLOCKS] = Field(default_factory=list)
    tools: list[_Tool] = Field(default_factory=list)
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    thinking: _Thinking = _Thinking(type="disabled")
    output_config: OutputConfig = OutputConfig()
    output_format: Format | None = None  # the older name of output_config.format

    def conversation(self) -> Conversation:
        # The renderer drops Claude Code's billing line, which changes with each request.
        messages: list[dict[str, Any]] = [
            {"role": "system", "content": s.text} for s in self.system
        ]
        for message in self._turns():
            messages += message.in_chat_shapes()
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
            thinking=self.thinking.type != "disabled",
            effort=efforts[-1] if efforts else None,
            thinking_budget=self.thinking.budget_tokens,
            schema=output_format.enforced if output_format else None,
        )

    def _turns(self) -> Iterator[_Message]:
        """Yield the messages that have not expired, with an assistant's consecutive ones joined."""
        user_messages = [at for at, message in enumerate(self.messages) if message.role == "user"]
        turn_at = max(user_messages, default=0)
        shown = (m for at, m in enumerate(self.messages) if at >= turn_at or m.clear_at == "never")
        for role, run in itertools.groupby(shown, key=lambda message: message.role):
            if role == "assistant":
                yield _Message(role=role, content=[block for each in run for block in each.content])
            else:
                yield from run


def _joined(texts: Iterable[str]) -> str:
    return "\n\n".join(texts)
