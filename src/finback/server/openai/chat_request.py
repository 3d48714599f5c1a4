"""The body of a Chat Completions request."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from finback.core.sampling import MAX_LOGPROBS
from finback.server.protocol.conversation import Conversation, Verbosity
from finback.server.protocol.fields import Fields, Unsupported, if_text
from finback.server.protocol.sampling import ChoiceFields
from finback.server.protocol.shapes import Effort, Format, Function, OutputConfig


class _Switches(Fields):
    """An object in which any key would change the prompt, so an unknown one is refused."""

    model_config = ConfigDict(extra="forbid")


class _Thinking(_Switches):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(default=None, ge=0)


class _TemplateSwitches(_Switches):
    """`chat_template_kwargs`, with which clients of vLLM and llama.cpp control thinking."""

    thinking: bool | None = None
    enable_thinking: bool | None = None
    reasoning_effort: Effort | None = None


class _Tool(Fields):
    type: Literal["function"]
    function: Function


class _ToolChoice(Fields):
    type: Literal["auto", "none", "required", "function"]
    function: Function | None = None

    @model_validator(mode="after")
    def _named(self) -> Self:
        if (self.type == "function") != (self.function is not None):
            raise ValueError('the type "function" and a function with a name go together')
        return self


def _flattened(given: object) -> object:
    """Lift the schema and its description out of `response_format.json_schema`."""
    if isinstance(given, dict) and isinstance(inner := given.get("json_schema"), dict):
        return {**inner, "type": given.get("type")}
    return given


class ChatRequest(ChoiceFields):
    """The validated body of `POST /v1/chat/completions`."""

    unsupported: ClassVar[Unsupported] = MappingProxyType(
        {
            **ChoiceFields.unsupported,
            "add_generation_prompt": (True,),
            "audio": (),
            "chat_template": (),
            "continue_final_message": (False,),
            "documents": ([],),
            "echo": (False,),
            "function_call": ("none",),
            "functions": ([],),
            "instructions": ("",),
            "modalities": (["text"],),
            "output_config.task_budget": (),
            "reasoning": ({},),
            "system": ("",),
            "web_search_options": (),
        }
    )
    counterparts: ClassVar[Mapping[str, str]] = MappingProxyType(
        {
            "function_call": "tool_choice",
            "functions": "tools",
            "instructions": "a system message",
            "reasoning": "reasoning_effort",
            "system": "a system message",
        }
    )

    messages: list[dict[str, Any]]
    tools: list[_Tool] = Field(default_factory=list)
    tool_choice: Annotated[_ToolChoice, if_text(lambda mode: {"type": mode})] = _ToolChoice(
        type="auto"
    )
    parallel_tool_calls: bool = True
    response_format: Annotated[Format | None, BeforeValidator(_flattened)] = None
    verbosity: Verbosity = "medium"
    thinking: _Thinking | None = None
    reasoning_effort: Effort | None = None
    chat_template_kwargs: _TemplateSwitches = _TemplateSwitches()
    enable_thinking: bool | None = None  # as clients of Alibaba's API send it
    output_config: OutputConfig = OutputConfig()  # proxies pass it on from Anthropic's clients
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_LOGPROBS)

    def conversation(self) -> Conversation:
        template, choice, config = self.chat_template_kwargs, self.tool_choice, self.output_config
        switches = (template.thinking, template.enable_thinking, self.enable_thinking)
        thinking = next((switch for switch in switches if switch is not None), None)
        if self.thinking is not None:
            thinking = self.thinking.type != "disabled"
        answer_format = self.response_format or config.format
        return Conversation(
            messages=self.messages,
            tools=[tool.function for tool in self.tools],
            tool_mode="required" if choice.type == "function" else choice.type,
            named_tool=choice.function.name if choice.function else None,
            parallel_calls=self.parallel_tool_calls,
            thinking=thinking,
            effort=self.reasoning_effort or template.reasoning_effort or config.effort,
            thinking_budget=self.thinking.budget_tokens if self.thinking else None,
            schema=answer_format.enforced if answer_format else None,
            verbosity=self.verbosity,
        )
