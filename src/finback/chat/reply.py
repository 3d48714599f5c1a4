"""A model's reply in a chat, whole and as the deltas that stream it, in no protocol's shape."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, Self

ReplyEnd = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Content:
    text: str


@dataclass(frozen=True)
class CallStart:
    index: int
    id: str
    name: str


@dataclass(frozen=True)
class CallArguments:
    index: int
    text: str  # the next characters of a JSON object


Delta = Reasoning | Content | CallStart | CallArguments


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # a JSON object, left unclosed if the call was cut off or is ambiguous


@dataclass(frozen=True)
class Reply:
    """A whole reply: the join of the deltas that `ReplyParser` emitted."""

    reasoning: str
    content: str
    tool_calls: tuple[ToolCall, ...]

    @classmethod
    def join(cls, deltas: Iterable[Delta]) -> Self:
        reasoning, content = [], []
        calls: list[tuple[CallStart, list[str]]] = []
        for delta in deltas:
            match delta:
                case Reasoning(text):
                    reasoning.append(text)
                case Content(text):
                    content.append(text)
                case CallStart():
                    calls.append((delta, []))
                case CallArguments(index, text):
                    calls[index][1].append(text)
        return cls(
            "".join(reasoning),
            "".join(content),
            tuple(ToolCall(call.id, call.name, "".join(texts)) for call, texts in calls),
        )

    def message(self) -> dict[str, Any]:
        """The assistant's message, ready to be appended to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["content"] = self.content or None
            message["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments},
                }
                for call in self.tool_calls
            ]
        return message
