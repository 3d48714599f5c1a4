"""The fields of a Chat Completions request that decide its prompt."""

from types import MappingProxyType
from typing import Any, ClassVar, Literal

from pydantic import ConfigDict, Field, field_validator

from finback.chat.prompt import Prompt, encode_chat
from finback.chat.tokenizer import Tokenizer
from finback.server.fields import Fields, Unsupported

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class _Switches(Fields):
    """An object in which any key would change the prompt, so an unknown one is refused."""

    model_config = ConfigDict(extra="forbid")


class Thinking(_Switches):
    type: Literal["enabled", "adaptive", "disabled"]


class TemplateSwitches(_Switches):
    """How clients of vLLM and llama.cpp set the same things."""

    thinking: bool | None = None
    enable_thinking: bool | None = None
    reasoning_effort: Effort | None = None


class Conversation(Fields):
    unsupported: ClassVar[Unsupported] = MappingProxyType(
        {
            "add_generation_prompt": (True,),
            "audio": (),
            "chat_template": (),
            "continue_final_message": (False,),
            "documents": ([],),
            "function_call": ("none",),
            "functions": ([],),
            "modalities": (["text"],),
            "reasoning": ({},),
            "verbosity": ("medium",),
            "web_search_options": (),
        }
    )

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] = Field(default_factory=list)
    tool_choice: Literal["auto", "none"] = "auto"
    thinking: Thinking | None = None
    reasoning_effort: Effort | None = None
    chat_template_kwargs: TemplateSwitches = TemplateSwitches()

    @field_validator("tool_choice", mode="before")
    @classmethod
    def _not_forced(cls, choice: object) -> object:
        if choice == "required" or isinstance(choice, dict):
            raise ValueError('finback cannot force a tool call. Use "auto" or "none"')
        return choice

    @field_validator("tools")
    @classmethod
    def _not_strict(cls, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        functions = (tool.get("function") for tool in tools)
        if any(isinstance(function, dict) and function.get("strict") for function in functions):
            raise ValueError('finback does not enforce schemas, so "strict" must not be true')
        return tools

    def prompt(self, tokenizer: Tokenizer) -> Prompt:
        template = self.chat_template_kwargs
        thinking = template.enable_thinking if template.thinking is None else template.thinking
        if self.thinking is not None:
            thinking = self.thinking.type != "disabled"
        return encode_chat(
            tokenizer,
            self.messages,
            tools=self.tools if self.tool_choice == "auto" else None,
            thinking=thinking,
            effort=self.reasoning_effort or template.reasoning_effort,
        )
