"""The body of a Chat Completions request."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from finback.core.sampling import MAX_LOGPROBS
from finback.server.protocol.conversation import Conversation, Verbosity
from finback.server.protocol.counting import FEW_TOOLS
from finback.server.protocol.fields import Array, Fields, Unsupported, if_text
from finback.server.protocol.sampling import ChoiceFields
from finback.server.protocol.shapes import (
    AS_REASONING,
    AS_THINKING,
    Budget,
    Effort,
    Format,
    Function,
    OutputConfig,
    Reasoning,
    ThinkingType,
)


class _Switches(Fields):
    """An object in which any key would change the prompt, so an unknown one is refused."""

    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _one_unknown_key(cls, given: object) -> object:
        """Keep only the first unknown key, since pydantic would describe every one."""
        if isinstance(given, dict):
            known = cls.model_fields
            for name, value in given.items():
                if name not in known and value is not None:
                    return {name: value} | {key: given[key] for key in known if key in given}
        return given


class _Thinking(_Switches):
    type: ThinkingType
    budget_tokens: Budget = None
    display: str | None = None  # the thinking comes back whole
    clear_thinking: bool = True


class _Reasoning(Reasoning):
    exclude: bool = False  # the model thinks, but the answer leaves that out


class _TemplateSwitches(_Switches):
    """`chat_template_kwargs`, with which clients of vLLM and llama.cpp control thinking."""

    thinking: bool | None = None
    enable_thinking: bool | None = None
    reasoning_effort: Effort | None = None
    # These three are DeepSeek's, GLM's and Qwen's names for one switch.
    drop_thinking: bool = True
    clear_thinking: bool = True
    preserve_thinking: bool = False

    @property
    def keeps_reasoning(self) -> bool:
        return self.preserve_thinking or not self.drop_thinking or not self.clear_thinking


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
            "system": ("",),
            "web_search_options": (),
        }
    )
    counterparts: ClassVar[Mapping[str, str]] = MappingProxyType(
        {
            "function_call": "tool_choice",
            "functions": "tools",
            "instructions": "a system message",
            "system": "a system message",
        }
    )

    messages: Array[dict[str, Any]]
    tools: Annotated[Array[_Tool], FEW_TOOLS] = Field(default_factory=list)
    tool_choice: Annotated[_ToolChoice, if_text(lambda mode: {"type": mode})] = _ToolChoice(
        type="auto"
    )
    parallel_tool_calls: bool = True
    response_format: Annotated[Format | None, BeforeValidator(_flattened)] = None
    verbosity: Verbosity = "medium"
    thinking: Annotated[_Thinking | None, AS_THINKING] = None
    reasoning_effort: Effort | None = None
    reasoning: Annotated[_Reasoning, AS_REASONING] = _Reasoning()
    chat_template_kwargs: _TemplateSwitches = _TemplateSwitches()
    enable_thinking: bool | None = None  # as clients of Alibaba's API send it
    output_config: OutputConfig = OutputConfig()  # proxies pass it on from Anthropic's clients
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_LOGPROBS)

    def conversation(self) -> Conversation:
        template, choice, config = self.chat_template_kwargs, self.tool_choice, self.output_config
        switches = (
            template.thinking,
            template.enable_thinking,
            self.enable_thinking,
            self.reasoning.thinking,
        )
        thinking = next((switch for switch in switches if switch is not None), None)
        budget = self.reasoning.max_tokens
        keep_reasoning = template.keeps_reasoning
        if self.thinking is not None:
            keep_reasoning = keep_reasoning or not self.thinking.clear_thinking
            thinking = self.thinking.type != "disabled"
            budget = budget if self.thinking.budget_tokens is None else self.thinking.budget_tokens
        answer_format = self.response_format or config.format
        return Conversation(
            messages=self.messages,
            tools=[tool.function for tool in self.tools],
            tool_mode="required" if choice.type == "function" else choice.type,
            named_tool=choice.function.name if choice.function else None,
            parallel_calls=self.parallel_tool_calls,
            thinking=thinking,
            effort=self.reasoning_effort
            or self.reasoning.effort
            or template.reasoning_effort
            or config.effort,
            thinking_budget=budget,
            schema=answer_format.enforced if answer_format else None,
            strict_schema=bool(answer_format and answer_format.strict),
            keep_reasoning=keep_reasoning,
            verbosity=self.verbosity,
        )
