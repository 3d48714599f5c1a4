"""The content blocks of a Messages request, and the text that the model is shown for each."""

import json
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from finback.chat.history import UNREADABLE, result_parts
from finback.server.protocol.fields import Array, Fields, if_text, if_unknown
from finback.server.protocol.shapes import paragraphs

AS_BLOCKS = if_text(lambda text: [{"type": "text", "text": text}])


class Text(Fields):
    type: Literal["text"]
    text: str = ""


class Unreadable(Fields):
    """A block with no text for the model: an image, or the work of a tool that Anthropic runs."""

    type: Literal["unreadable"]
    kind: str = "unreadable"

    @property
    def text(self) -> str:
        return UNREADABLE if self.kind in ("image", "document") else f"[Unsupported {self.kind}]"


_Passages = Annotated[
    Array[
        Annotated[
            Text | Unreadable, Field(discriminator="type"), if_unknown({"text"}, "unreadable")
        ]
    ],
    AS_BLOCKS,
]


class _Source(Fields):
    data: str = ""
    content: _Passages = Field(default_factory=list)


class _Document(Fields):
    type: Literal["document"]
    title: str = ""
    context: str = ""
    source: _Source

    @property
    def text(self) -> str:
        return paragraphs(self.title, self.context, self.source.data, joined(self.source.content))


class _SearchResult(Fields):
    type: Literal["search_result"]
    title: str = ""
    source: str = ""
    content: _Passages = Field(default_factory=list)

    @property
    def text(self) -> str:
        return paragraphs(self.title, self.source, joined(self.content))


class _BrowserState(Fields):
    type: Literal["browser_state"]
    tabs: Array[dict[str, Any]] = Field(default_factory=list)
    state_changes: Array[dict[str, Any]] = Field(default_factory=list)

    @property
    def text(self) -> str:
        changes = {"state_changes": self.state_changes} if self.state_changes else {}
        return json.dumps({"tabs": self.tabs, **changes}, ensure_ascii=False)


class _ToolReference(Fields):
    type: Literal["tool_reference"]
    text: str = Field(alias="tool_name")


def _binary_as_unreadable(block: object) -> object:
    """Mark a document as unreadable unless its source is text."""
    match block:
        case {"type": "document", "source": {"type": "text" | "content"}}:
            return block
        case {"type": "document"}:
            return {"type": "unreadable", "kind": "document"}
    return block


Shown = Text | _Document | _SearchResult | _BrowserState | _ToolReference | Unreadable
"""The blocks that become text, in a message or in a tool's result."""

_SHOWN_TYPES = frozenset(
    {"text", "document", "search_result", "browser_state", "tool_reference", "unreadable"}
)


class Thought(Fields):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUse(Fields):
    type: Literal["tool_use"]
    id: str = ""
    name: str = ""
    input: Any = None


def _result_as_blocks(result: object) -> object:
    return result_parts(result, lambda value: json.dumps(value, ensure_ascii=False))


class ToolResult(Fields):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[
        Array[
            Annotated[
                Shown,
                Field(discriminator="type"),
                if_unknown(_SHOWN_TYPES, "unreadable"),
                BeforeValidator(_binary_as_unreadable),
            ]
        ],
        BeforeValidator(_result_as_blocks),
    ] = Field(default_factory=list)
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"

    def in_chat_shape(self) -> dict[str, Any]:
        text = joined(self.content)
        if self.is_error or self.status == "failed":  # the prompt has no other way to say so
            text = f"Error: {text}"
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": text}


Block = Annotated[
    Shown | Thought | ToolUse | ToolResult,
    Field(discriminator="type"),
    if_unknown(
        _SHOWN_TYPES | {"thinking", "redacted_thinking", "tool_use", "tool_result"}, "unreadable"
    ),
    BeforeValidator(_binary_as_unreadable),
]


def joined(blocks: Iterable[Shown]) -> str:
    return "\n\n".join(block.text for block in blocks)
