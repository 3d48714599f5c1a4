"""A reply as a growing list of text and tags, for readers that need to look ahead.

A reader is a generator, which yields when it needs an item that has not been sampled yet. It is
written as if the reply were whole, so its result cannot depend on where the tokens are cut.
"""

from collections.abc import Generator
from dataclasses import dataclass
from typing import TypeGuard, TypeVar

from finback.chat.markup import Kind, Tag

MAX_DETOURS = 64
"""How often a reply's readers may look far ahead in vain. The limit keeps parsing linear."""


@dataclass(frozen=True)
class ThinkMarker:
    text: str
    closes: bool


@dataclass(frozen=True)
class End:
    cut_off: bool
    text: str = ""


Item = str | Tag | ThinkMarker | End
Result = TypeVar("Result")
Reading = Generator[None, None, Result]


class UnreadableError(Exception):
    """Markup has no reading, or more than one. It never leaves the parser."""


class Items:
    """The items of one reply so far. The last is an `End`, which no reader steps over."""

    def __init__(self) -> None:
        self.sampled: list[Item] = []
        self.detours = 0

    def __getitem__(self, index: int) -> Item:
        return self.sampled[index]

    def wait(self, index: int) -> Reading[Item]:
        while index >= len(self.sampled):
            yield
        return self.sampled[index]

    def skip_space(self, index: int) -> Reading[int]:
        """Return the first index from `index` on whose item is more than whitespace."""
        while isinstance(item := (yield from self.wait(index)), str) and item.isspace():
            index += 1
        return index

    def peek(self, index: int) -> Reading[Item]:
        """Return the first item from `index` on that is more than whitespace."""
        return self[(yield from self.skip_space(index))]

    def first_character(self, index: int) -> Reading[str]:
        return text_of((yield from self.wait(index)))[:1]

    def text(self, start: int, end: int) -> str:
        return "".join(map(text_of, self.sampled[start:end]))

    def text_before(self, index: int, length: int = 40) -> str:
        return self.text(max(0, index - length), index)[-length:]

    def starts_line(self, index: int) -> bool:
        return self.text_before(index).rstrip(" \t").endswith("\n")

    def count_detour(self) -> None:
        self.detours += 1
        if self.detours > MAX_DETOURS:
            raise UnreadableError


def text_of(item: Item) -> str:
    return item if isinstance(item, str) else item.text


def is_marked(item: Item) -> TypeGuard[Tag]:
    return isinstance(item, Tag) and item.is_marked


def opens(item: Item, kind: Kind) -> TypeGuard[Tag]:
    """Whether an item opens a call or an argument, with a name that can be read."""
    return isinstance(item, Tag) and item.kind is kind and item.name is not None


def closes_exactly(item: Item, kind: Kind) -> bool:
    return isinstance(item, Tag) and item.kind is kind and item.closes and item.is_exact


def ends_thinking(item: Item) -> bool:
    return isinstance(item, ThinkMarker) and item.closes
