"""The body of an OpenAI Responses request. Nothing is stored, so `input` is the whole history."""

import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from finback.core.sampling import MAX_LOGPROBS
from finback.server.openai.responses_tools import CUSTOM_ARGUMENT, Tool, full_name, functions
from finback.server.protocol.conversation import UNREADABLE, Conversation, Verbosity, tool_call
from finback.server.protocol.fields import Fields, Unsupported, if_text
from finback.server.protocol.sampling import GenerationFields
from finback.server.protocol.shapes import Effort, Format

_AS_PARTS = if_text(lambda text: [{"type": "input_text", "text": text}])


class _Text(Fields):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


class _Attachment(Fields):
    type: Literal["input_image", "input_file"]
    text: ClassVar[str] = UNREADABLE


class _Message(Fields):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[list[_Text], _AS_PARTS]


class _Thought(Fields):
    type: Literal["reasoning"]
    content: list[_Text] = Field(default_factory=list)
    summary: list[_Text] = Field(default_factory=list)


class _FunctionCall(Fields):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str


class _CustomCall(Fields):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    input: str

    @property
    def arguments(self) -> str:
        return json.dumps({CUSTOM_ARGUMENT: self.input}, ensure_ascii=False)


class _Output(Fields):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Annotated[list[Annotated[_Text | _Attachment, Field(discriminator="type")]], _AS_PARTS]


class _MoreTools(Fields):
    """An input item in which Codex lists its tools if it takes the model for one of OpenAI's."""

    type: Literal["additional_tools"]
    tools: list[Tool]


_Item = Annotated[
    _Message | _Thought | _FunctionCall | _CustomCall | _Output | _MoreTools,
    Field(discriminator="type"),
    BeforeValidator(lambda item: {"type": "message", **item} if isinstance(item, dict) else item),
]


class _ToolChoice(Fields):
    type: Literal["auto", "none", "required", "function", "custom"]
    name: str | None = None

    @model_validator(mode="after")
    def _named(self) -> Self:
        if (self.type in ("function", "custom")) != (self.name is not None):
            raise ValueError('the type "function" or "custom" and a name go together')
        return self


class _Reasoning(Fields):
    effort: Effort | None = None
    context: Literal["auto", "all_turns", "current_turn"] = "auto"


class _TextOptions(Fields):
    format: Format = Format(type="text")
    verbosity: Verbosity = "medium"


class ResponsesRequest(GenerationFields):
    """The validated body of `POST /v1/responses`."""

    unsupported: ClassVar[Unsupported] = MappingProxyType(
        {
            **GenerationFields.unsupported,
            "background": (False,),
            "chat_template_kwargs": ({},),
            "context_management": ([],),
            "conversation": (),
            "n": (1,),
            "previous_response_id": (),
            "prompt": (),
            "prompt_cache_options.prewarm": (False,),
            "reasoning.experimental": ({},),
            "reasoning.mode": ("standard",),
            "reasoning_effort": (),
            "response_format": (),
            "system": ("",),
            "thinking": (),
            "truncation": ("disabled",),
        }
    )
    counterparts: ClassVar[Mapping[str, str]] = MappingProxyType(
        {
            "chat_template_kwargs": "reasoning.effort",
            "reasoning_effort": "reasoning.effort",
            "response_format": "text.format",
            "system": "instructions",
            "thinking": "reasoning.effort",
        }
    )

    input: Annotated[list[_Item], if_text(lambda text: [{"role": "user", "content": text}])]
    instructions: str | None = None
    tools: list[Tool] = Field(default_factory=list)
    tool_choice: Annotated[_ToolChoice, if_text(lambda mode: {"type": mode})] = _ToolChoice(
        type="auto"
    )
    parallel_tool_calls: bool = True
    reasoning: _Reasoning = _Reasoning()
    text: _TextOptions = _TextOptions()
    include: list[str] = Field(default_factory=list)
    top_logprobs: int = Field(default=0, ge=0, le=MAX_LOGPROBS)

    @property
    def logprobs(self) -> int | None:
        wanted = self.top_logprobs or "message.output_text.logprobs" in self.include
        return self.top_logprobs if wanted else None

    def conversation(self) -> Conversation:
        mode = self.tool_choice.type
        return Conversation(
            messages=_in_chat_shapes(self.instructions, self._shown),
            tools=functions(self.all_tools),
            tool_mode="required" if mode == "function" or mode == "custom" else mode,
            named_tool=self.tool_choice.name,
            parallel_calls=self.parallel_tool_calls,
            effort=self.reasoning.effort,
            schema=self.text.format.enforced,
            verbosity=self.text.verbosity,
        )

    @property
    def all_tools(self) -> list[Tool]:
        added = (item.tools for item in self.input if isinstance(item, _MoreTools))
        return list(itertools.chain(self.tools, *added))

    @property
    def _shown(self) -> list[_Item]:
        """The input items that the model sees: `current_turn` drops earlier turns' reasoning."""
        if self.reasoning.context != "current_turn":
            return self.input
        items = list(enumerate(self.input))
        user_messages = [
            at for at, item in items if isinstance(item, _Message) and item.role == "user"
        ]
        turn_at = max(user_messages, default=0)
        return [item for at, item in items if at >= turn_at or not isinstance(item, _Thought)]


def _in_chat_shapes(instructions: str | None, items: Sequence[_Item]) -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = []
    if instructions:
        messages.append({"role": "system", "content": instructions})
    results_at = 0  # a result goes straight after its turn, even if a message came between them
    for item in items:
        if isinstance(item, _Output):
            result = {"role": "tool", "tool_call_id": item.call_id, "content": _joined(item.output)}
            messages.insert(results_at, result)
            results_at += 1
        elif isinstance(item, _Message) and item.role != "assistant":
            # System text opens the prompt, so later instructions would rewrite all that follows.
            opens = item.role != "user" and all(each["role"] == "system" for each in messages)
            messages.append(
                {"role": "system" if opens else "user", "content": _joined(item.content)}
            )
        elif not isinstance(item, _MoreTools):
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "tool_calls": []})
                results_at = len(messages)
            _extend(messages[-1], item)
    return messages


def _extend(turn: dict[str, Any], item: _Message | _Thought | _FunctionCall | _CustomCall) -> None:
    if isinstance(item, _FunctionCall | _CustomCall):
        name = full_name(item.namespace, item.name)
        turn["tool_calls"].append(tool_call(item.call_id, name, item.arguments))
        return
    if isinstance(item, _Thought):
        key, text = "reasoning_content", _joined(item.content or item.summary)
    else:
        key, text = "content", _joined(item.content)
    turn[key] = f"{turn[key]}\n\n{text}" if key in turn else text


def _joined(parts: Iterable[_Text | _Attachment]) -> str:
    return "\n\n".join(part.text for part in parts)
