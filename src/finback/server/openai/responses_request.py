"""The body of an OpenAI Responses request."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from finback.chat.formats import ChatFormat
from finback.core.sampling import MAX_LOGPROBS
from finback.server.openai.responses_input import Item, added_tools, chat_messages
from finback.server.openai.responses_tools import Tool, functions
from finback.server.protocol.conversation import Conversation, Verbosity
from finback.server.protocol.counting import FEW_TOOLS
from finback.server.protocol.fields import Array, Fields, Unsupported, if_text
from finback.server.protocol.sampling import GenerationFields
from finback.server.protocol.shapes import AS_REASONING, Format, Reasoning


class _ToolChoice(Fields):
    type: Literal["auto", "none", "required", "function", "custom"]
    name: str | None = None

    @model_validator(mode="after")
    def _named(self) -> Self:
        if (self.type in ("function", "custom")) != (self.name is not None):
            raise ValueError('the type "function" or "custom" and a name go together')
        return self


class _Reasoning(Reasoning):
    context: Literal["auto", "all_turns", "current_turn"] = "auto"
    summary: str | None = None


class _TextOptions(Fields):
    format: Format = Format(type="text")
    verbosity: Verbosity = "medium"


class StoredItems(Fields):
    """The items of a stored response, which a request continues."""

    items: Array[Item]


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
            "prompt": (),
            "prompt_cache_options.prewarm": (False,),
            "reasoning.experimental": ({},),
            "reasoning.mode": ("standard",),
            "reasoning_effort": (),
            "response_format": (),
            "system": ("",),
            "thinking": (),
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

    input: Annotated[Array[Item], if_text(lambda text: [{"role": "user", "content": text}])]
    previous_response_id: str | None = None
    store: bool = True
    truncation: Literal["auto", "disabled"] = "disabled"
    instructions: str | None = None
    tools: Annotated[Array[Tool], FEW_TOOLS] = Field(default_factory=list)
    tool_choice: Annotated[_ToolChoice, if_text(lambda mode: {"type": mode})] = _ToolChoice(
        type="auto"
    )
    parallel_tool_calls: bool = True
    reasoning: Annotated[_Reasoning, AS_REASONING] = _Reasoning()
    text: _TextOptions = _TextOptions()
    include: Array[str] = Field(default_factory=list)
    top_logprobs: int = Field(default=0, ge=0, le=MAX_LOGPROBS)

    @property
    def logprobs(self) -> int | None:
        wanted = self.top_logprobs or "message.output_text.logprobs" in self.include
        return self.top_logprobs if wanted else None

    def with_input(self, items: list[Item]) -> Self:
        return self.model_copy(update={"input": items})

    def conversation(self, chat_format: ChatFormat) -> Conversation:
        mode = self.tool_choice.type
        past_reasoning = self.reasoning.context != "current_turn"
        return Conversation(
            messages=chat_messages(
                chat_format, self.instructions, self.input, past_reasoning=past_reasoning
            ),
            tools=functions(self.all_tools),
            tool_mode="required" if mode == "function" or mode == "custom" else mode,
            named_tool=self.tool_choice.name,
            parallel_calls=self.parallel_tool_calls,
            thinking=self.reasoning.thinking,
            effort=self.reasoning.effort,
            thinking_budget=self.reasoning.max_tokens,
            schema=self.text.format.enforced,
            strict_schema=bool(self.text.format.strict),
            verbosity=self.text.verbosity,
        )

    @property
    def all_tools(self) -> list[Tool]:
        return [*self.tools, *added_tools(self.input)]
