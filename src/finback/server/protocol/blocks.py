"""A turn as blocks that open, grow and close in order, as Messages and Responses send it."""

import json
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any, Literal

from finback.chat.reply import CallArguments, CallStart, Content, Reasoning
from finback.server.protocol.turn import Turn

Kind = Literal["reasoning", "content", "call"]


@dataclass
class Block:
    """A run of reasoning or of content, or one tool call, with the text that it has so far."""

    index: int
    kind: Kind
    call_id: str = ""
    name: str = ""
    texts: list[str] = field(default_factory=list)
    logprobs: list[dict[str, Any]] = field(default_factory=list)  # of content, if asked for

    @property
    def text(self) -> str:
        return "".join(self.texts)

    def arguments(self) -> dict[str, Any] | None:
        """Parse a call's arguments.

        The result is None if they are unclosed, or hold what JSON cannot carry, such as 1e999.
        """
        try:
            arguments: dict[str, Any] = json.loads(self.text)
            json.dumps(arguments, allow_nan=False, ensure_ascii=False).encode()
        except (ValueError, RecursionError):
            return None
        return arguments


@dataclass(frozen=True)
class Opened:
    block: Block


@dataclass(frozen=True)
class Grew:
    block: Block
    text: str
    logprobs: list[dict[str, Any]]


@dataclass(frozen=True)
class Closed:
    block: Block


async def block_changes(turn: Turn) -> AsyncIterator[Opened | Grew | Closed]:
    """Group a turn's deltas into blocks, and yield each opening, growth and closing."""
    block: Block | None = None
    unplaced: list[dict[str, Any]] = []  # logprobs of tokens whose text is still held back
    async for increment in turn.increments():
        if increment.logprob and not increment.is_reasoning:
            unplaced.append(increment.logprob)
        for delta in increment.deltas:
            index = 0 if block is None else block.index + 1
            opened = None
            match delta:
                case CallStart():
                    opened = Block(index, "call", delta.id, delta.name)
                case Reasoning() if block is None or block.kind != "reasoning":
                    opened = Block(index, "reasoning")
                case Content() if block is None or block.kind != "content":
                    opened = Block(index, "content")
            if opened is not None:
                if block is not None:
                    yield Closed(block)
                block = opened
                yield Opened(block)
            assert block is not None  # arguments follow their call's start
            if isinstance(delta, Reasoning | Content | CallArguments):
                logprobs = unplaced if isinstance(delta, Content) else []
                unplaced = []
                block.texts.append(delta.text)
                block.logprobs += logprobs
                yield Grew(block, delta.text, logprobs)
    if block is not None:
        yield Closed(block)
