"""The items of a Responses request's `input`, and the chat messages that they amount to."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Annotated, Any, Literal, get_args

from pydantic import AliasChoices, BeforeValidator, Field

from finback.chat.formats import ChatFormat
from finback.chat.history import UNREADABLE
from finback.server.http.errors import FieldError
from finback.server.openai.responses_tools import CUSTOM_ARGUMENT, Tool, full_name, functions
from finback.server.protocol.conversation import tool_call
from finback.server.protocol.fields import Array, Fields, if_text, if_unknown

_TextType = Literal[
    "encrypted_content",  # which Codex fills with plain text for models other than OpenAI's
    "input_text",
    "output_text",
    "reasoning_text",
    "refusal",
    "summary_text",
    "text",
]


class _Text(Fields):
    type: _TextType
    text: str = Field("", validation_alias=AliasChoices("text", "refusal", "encrypted_content"))


class _Attachment(Fields):
    type: Literal["attachment"]
    kind: str = "attachment"

    @property
    def text(self) -> str:
        return UNREADABLE


_Part = Annotated[
    _Text | _Attachment,
    Field(discriminator="type"),
    if_unknown(get_args(_TextType), "attachment"),
    if_text(lambda text: {"type": "input_text", "text": text}),
]
_Parts = Annotated[Array[_Part], if_text(lambda text: [{"type": "input_text", "text": text}])]


class _Message(Fields):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: _Parts = Field(default_factory=list)


class _AgentMessage(Fields):
    """What one of Codex's agents says to another, for which it is a user's message."""

    type: Literal["agent_message"]
    content: _Parts = Field(default_factory=list)


class _Thought(Fields):
    type: Literal["reasoning"]
    content: _Parts = Field(default_factory=list)
    summary: _Parts = Field(default_factory=list)


class _FunctionCall(Fields):
    type: Literal["function_call"]
    call_id: str = ""
    name: str = ""
    namespace: str | None = None
    arguments: Any = ""


class _CustomCall(Fields):
    type: Literal["custom_tool_call"]
    call_id: str = ""
    name: str = ""
    namespace: str | None = None
    input: str = ""

    @property
    def arguments(self) -> dict[str, str]:
        return {CUSTOM_ARGUMENT: self.input}


class _Output(Fields):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str = ""
    output: Any = ""  # text, parts as Chat Completions reads them, or any JSON


class _MoreTools(Fields):
    """An item in which Codex lists tools: all of them, or those that a search has found."""

    type: Literal["additional_tools", "tool_search_output"]
    call_id: str | None = None
    tools: Array[Tool] = Field(default_factory=list)


class _Other(Fields):
    """An item that only OpenAI's servers write or read, such as a web search."""

    type: Literal["other"]
    kind: str = "other"


_KNOWN = frozenset(
    kind
    for item in (_Message, _AgentMessage, _Thought, _FunctionCall, _CustomCall, _Output, _MoreTools)
    for kind in get_args(item.model_fields["type"].annotation)
)


def _respelled(item: object) -> object:
    """Give a message its type, and make a built-in tool's call or result a function's."""
    if not isinstance(item, dict):
        return item
    kind = item.get("type") or "message"
    if kind == "message" and item.get("role") == "tool":  # a result as Chat Completions spells it
        call_id = item.get("tool_call_id") or item.get("call_id")
        return {"type": "function_call_output", "call_id": call_id, "output": item.get("content")}
    if isinstance(kind, str) and kind not in _KNOWN and item.get("call_id"):
        if kind.endswith("_call"):
            arguments = item.get("arguments") or item.get("action") or item.get("operation")
            name = kind.removesuffix("_call")
            return {**item, "type": "function_call", "name": name, "arguments": arguments}
        if kind.endswith("_call_output"):
            return {**item, "type": "function_call_output"}
    return {**item, "type": kind}


Item = Annotated[
    _Message
    | _AgentMessage
    | _Thought
    | _FunctionCall
    | _CustomCall
    | _Output
    | _MoreTools
    | _Other,
    Field(discriminator="type"),
    if_unknown(_KNOWN, "other"),
    BeforeValidator(_respelled),
]


def added_tools(items: Iterable[Item]) -> list[Tool]:
    return [tool for item in items if isinstance(item, _MoreTools) for tool in item.tools]


def chat_messages(
    chat_format: ChatFormat,
    instructions: str | None,
    items: Sequence[Item],
    *,
    past_reasoning: bool,
) -> list[dict[str, Any]]:
    """Return the items as messages. Without `past_reasoning`, earlier turns lose theirs."""
    newest = _newest_question(items)
    shown = (
        item
        for at, item in enumerate(items)
        if role_of(item) and (past_reasoning or at >= newest or not isinstance(item, _Thought))
    )
    messages: list[dict[str, Any]] = []
    if instructions:
        messages.append({"role": "system", "content": instructions})
    # V4's system text opens the prompt, so later instructions would rewrite all that follows.
    is_opening = True
    for role, run in groupby(shown, key=role_of):
        is_opening = is_opening and role in ("system", "developer")
        is_system = role in ("system", "developer") and (is_opening or chat_format.has_system_turns)
        if role == "assistant":
            messages.append(_turn(list(run)))
        else:
            messages += _inputs(run, "system" if is_system else "user")
    return messages


def role_of(item: Item) -> str | None:
    """Return the role of the message to which an item belongs, or None if it is not shown."""
    match item:
        case _Message():
            return item.role
        case _AgentMessage():
            return "user"
        case _Thought() | _FunctionCall() | _CustomCall():
            return "assistant"
        case _Output() | _MoreTools(call_id=str()):
            return "tool"
    return None


def _newest_question(items: Sequence[Item]) -> int:
    return max((at for at, item in enumerate(items) if role_of(item) == "user"), default=0)


def check_readable(items: Sequence[Item]) -> None:
    """Refuse what is new in a request's own items and cannot be shown to the model."""
    newest = _newest_question(items)
    for at, item in enumerate(items):
        where = f"input.{at}"
        if isinstance(item, _Other) and at == len(items) - 1:
            raise FieldError(where, f"{where}: finback does not support the type {item.kind!r}.")
        if at == newest and isinstance(item, _Message) and item.role == "user":
            if "content" not in item.model_fields_set:
                raise FieldError(where, f"{where}: a user message needs content.")
            for part in item.content:
                if isinstance(part, _Text) and "text" not in part.model_fields_set:
                    raise FieldError(where, f"{where}: a text part needs text.")
                if isinstance(part, _Attachment):
                    cause = f"has a part of type {part.kind!r}. This model reads only text."
                    raise FieldError(where, f"{where} {cause}")


def _turn(items: Sequence[Item]) -> dict[str, Any]:
    thoughts = (item.content or item.summary for item in items if isinstance(item, _Thought))
    texts = (item.content for item in items if isinstance(item, _Message))
    return {
        "role": "assistant",
        "content": "\n\n".join(map(_joined, texts)),
        "reasoning_content": "\n\n".join(map(_joined, thoughts)),
        "tool_calls": [
            tool_call(item.call_id, full_name(item.namespace, item.name), item.arguments)
            for item in items
            if isinstance(item, _FunctionCall | _CustomCall)
        ],
    }


def _inputs(items: Iterable[Item], role: str) -> Iterator[dict[str, Any]]:
    """Yield results as such, and messages with the given role."""
    for item in items:
        if isinstance(item, _Output):
            yield {"role": "tool", "tool_call_id": item.call_id, "content": item.output}
        elif isinstance(item, _MoreTools):
            names = "\n".join(function.name for function in functions(item.tools))
            yield {"role": "tool", "tool_call_id": item.call_id, "content": names}
        elif isinstance(item, _Message | _AgentMessage):
            yield {"role": role, "content": _joined(item.content)}


def _joined(parts: Iterable[_Text | _Attachment]) -> str:
    return "\n\n".join(part.text for part in parts)
