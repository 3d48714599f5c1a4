"""Finds where an argument's value ends, when tags inside it may be quotations or slips.

A value is passed on as it arrives, up to its first marker. What follows is held until it is known
whether the value quotes that tag or ends there. A value may quote tags, or have a damaged closing
tag, but not both: that reading could swallow any amount of structure.
"""

import json
import re
from collections.abc import Callable, Collection, Container
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NoReturn

from finback.chat.lookahead import (
    End,
    Item,
    Items,
    Reading,
    UnreadableError,
    closes_exactly,
    is_marked,
    opens,
    text_of,
)
from finback.chat.markup import BareTag, Kind, Tag, bare_tags
from finback.chat.signature import Signature

_BEFORE_MENTION = tuple("`'\"“( \t")
_AFTER_MENTION = tuple("`'\"”), \n")
# The characters on the two sides of a tag that a sentence or a command quotes.
_AROUND_MENTION = ("``", "''", '""', "“”", "()", "  ", " ,", " )", "( ")
_FENCED = re.compile("```.*?```", re.DOTALL)
# The end of a value that may be what is left of a closing tag without its marker.
_DEBRIS = re.compile(r"(?:<[^\n]*|>|DSML[^\n]*)\s*\Z")


class Closer(Enum):
    EXACT = auto()
    DAMAGED = auto()
    MISSING = auto()


@dataclass(frozen=True)
class Value:
    text: str
    end: int  # the index after its closing tag, or of the tag that came instead
    closer: Closer
    quotes_tags: bool = False


def parse_json(text: str) -> Any:
    """Parse strict JSON, which has no NaN, or raise `ValueError`."""
    try:
        return json.loads(text, parse_constant=_refuse)
    except RecursionError:
        raise ValueError("the nesting is too deep") from None


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


def read_json(items: Items, start: int) -> Reading[int | None]:
    """Return the index of the tag that follows a JSON value, or None if no JSON is there.

    JSON delimits itself, so any tag inside one of its strings is a quotation.
    """
    index, in_string, is_escaped, has_quoted = start, False, False, False
    while not isinstance(item := (yield from items.wait(index)), End):
        if isinstance(item, Tag):
            if not in_string:
                break
            has_quoted = True
        text = text_of(item)
        for character in text:
            if is_escaped:
                is_escaped = False
            elif character == "\\":
                is_escaped = in_string
            elif character == '"':
                in_string = not in_string
            elif character == "\n":
                in_string = False  # no JSON string spans lines, so parsing will fail
        index += 1
    try:
        parse_json(items.text(start, index))
    except ValueError:
        if has_quoted:
            items.count_detour()
        return None
    return index


class ValueReader:
    """Reads raw values for one call. `given` holds the names of its arguments so far."""

    def __init__(
        self, items: Items, signature: Signature, given: Collection[str], tools: Container[str]
    ) -> None:
        self._items = items
        self._signature = signature
        self._given = given
        self._tools = tools

    def read(self, start: int, write: Callable[[str], None]) -> Reading[Value]:
        """Read the value at `start`, and pass its text to `write` as that becomes certain."""
        value = yield from self._read(start, write)
        if self._holds_bare_structure(value.text):
            raise UnreadableError
        return value

    def may_be_structure(self, tag: BareTag) -> bool:
        """Whether a tag without its marker names an absent argument or an offered tool."""
        if tag.name is None:
            return False
        if tag.kind is Kind.CALL:
            return tag.name in self._tools
        return tag.name not in self._given and (tag.is_typed or tag.name in self._signature.names)

    def _holds_bare_structure(self, text: str) -> bool:
        """Whether a value may have run on through tags that lost their marker.

        Quoted XML closes what it opens. Structure leaves its last opening tag for the value's
        own closing tag to close.
        """
        text = _FENCED.sub("`", text)
        unclosed: dict[Kind, list[bool]] = {Kind.CALL: [], Kind.ARGUMENT: []}
        stray_end = None  # where the tag before ends, if it closed nothing
        for tag in bare_tags(text):
            follows_stray = stray_end is not None and not text[stray_end : tag.start].strip()
            stray_end = None
            if tag.closes and unclosed[tag.kind]:
                unclosed[tag.kind].pop()
            elif tag.closes:
                stray_end = tag.end
            elif not tag.is_self_closing:
                is_placed = tag.starts_line or follows_stray
                is_next = follows_stray and tag.is_typed
                unclosed[tag.kind].append(is_next or (is_placed and self.may_be_structure(tag)))
        return any(map(any, unclosed.values()))

    def _read(self, start: int, write: Callable[[str], None]) -> Reading[Value]:
        items, index, held = self._items, start, ""
        while True:
            item = yield from items.wait(index)
            if isinstance(item, End):
                raise UnreadableError
            if isinstance(item, Tag):
                if (yield from self._is_closer(index, item)):
                    write(held)
                    closer = Closer.EXACT if item.is_exact else Closer.DAMAGED
                    return Value(items.text(start, index), index + 1, closer)
                if item.is_marked or not item.is_whole:
                    break
            # A last newline is layout if the closing tag proves to be missing.
            text = held + text_of(item)
            held = "\n" if text.endswith("\n") else ""
            write(text.removesuffix("\n"))
            index += 1
        so_far = items.text(start, index)
        is_fenced = so_far.count("```") % 2 == 1
        end = yield from self._closer_after_quotation(index, is_fenced)
        if end is not None:
            write(held + items.text(index, end))
            return Value(items.text(start, end), end + 1, Closer.EXACT, quotes_tags=True)
        items.count_detour()
        if is_fenced or not (yield from self._lacks_closer(index, item, so_far)):
            raise UnreadableError
        return Value(so_far.removesuffix("\n"), index, Closer.MISSING)

    def _is_closer(self, index: int, tag: Tag) -> Reading[bool]:
        """Whether a tag looks like an argument's closing tag, and structure follows it."""
        if tag.name is not None or tag.kind not in (Kind.ARGUMENT, None):
            return False
        if not tag.text.startswith("<") or not (tag.closes or (tag.kind and tag.is_whole)):
            return False
        if not tag.closes and (not tag.is_marked or self._items.text_before(index, 1) == "/"):
            return False
        following = yield from self._items.peek(index + 1)
        if tag.is_exact:
            if closes_exactly(self._items[index + 1], Kind.ARGUMENT):
                raise UnreadableError  # the tag is doubled, or the value ends by quoting it
            return _is_structure(following)
        is_call_open = opens(following, Kind.ARGUMENT) or closes_exactly(following, Kind.CALL)
        if tag.kind is None and self._items.starts_line(index) and not is_call_open:
            return False  # it may be the call's closing tag, after a newline that is layout
        return is_marked(following) and not closes_exactly(following, Kind.ARGUMENT)

    def _closer_after_quotation(self, index: int, is_fenced: bool) -> Reading[int | None]:
        """Return where the value closes if its tags are quotations, or None if it never does."""
        items = self._items
        depth = 0  # quoted arguments that are open
        mentions = 0  # quoted opening tags that may or may not have a closing one
        in_call = has_call = has_argument = could_end_sooner = False
        last_closer = None  # a quoted closing tag that only whitespace has followed
        is_matched = False  # `last_closer` closes a quoted opening tag
        while not isinstance(item := (yield from items.wait(index)), End):
            if not is_marked(item):
                if not text_of(item).isspace():
                    last_closer = None
                index += 1
                continue
            starts_line = items.starts_line(index)
            is_nested = depth or in_call or (has_call and item.kind is Kind.BLOCK)
            if starts_line and not is_nested and not is_fenced:
                could_end_sooner = could_end_sooner or self._may_follow_value(item)
            elif not (is_nested or has_call or is_fenced) and self._opens_absent(item):
                could_end_sooner = could_end_sooner or not self._is_in_span(index)
            closes_quoted = bool(depth or mentions) if item.kind is Kind.ARGUMENT else has_call
            if closes_exactly(item, Kind.ARGUMENT):
                following = yield from items.peek(index + 1)
                continues = closes_exactly(following, Kind.ARGUMENT) or not _is_structure(following)
                if depth:
                    depth -= 1
                elif mentions and continues:
                    mentions -= 1
                elif (yield from self._is_closer(index, item)):
                    if (could_end_sooner or in_call) and has_argument:
                        raise UnreadableError
                    if last_closer is not None:
                        is_glued = items[index - 1] is last_closer
                        if not is_matched or (is_glued and last_closer.kind is Kind.ARGUMENT):
                            raise UnreadableError  # the model may have corrected its closing tag
                    return index
                elif (yield from self._may_lack_opener(index + 1)):
                    raise UnreadableError
            elif item.closes and item.kind in (Kind.ARGUMENT, None) and not closes_quoted:
                if (yield from items.first_character(index + 1)) == "\n" and not item.is_exact:
                    raise UnreadableError  # it may end the value, before a lost opening tag
            elif item.kind is Kind.CALL and (item.closes or item.name is not None):
                has_call = has_call or not item.closes
                in_call = (starts_line or in_call) and not item.closes
            elif not item.closes and (
                item.kind is Kind.ARGUMENT or (starts_line and not item.is_whole)
            ):
                is_set_off = (yield from items.first_character(index + 1)) in _AFTER_MENTION
                is_mention = yield from self._is_mention(index, item, is_fenced and not has_call)
                if not is_mention:
                    depth += 1
                    has_argument = True
                elif not is_set_off:
                    mentions += 1
            last_closer, is_matched = item if item.closes else None, closes_quoted
            index += 1
        if item.cut_off:
            raise UnreadableError  # the closing tag may have been about to come
        return None

    def _is_mention(self, index: int, tag: Tag, is_fenced: bool) -> Reading[bool]:
        """Whether a quoted opening tag of an argument may stand without a closing one."""
        items, signature = self._items, self._signature
        before = items.text_before(index, 1)
        after = yield from items.first_character(index + 1)
        is_foreign = not signature.is_open and tag.name not in signature.names
        if items.starts_line(index):
            may_stand = tag.is_whole and is_foreign and (is_fenced or tag.name is None)
            return may_stand and after in _AFTER_MENTION
        if self._is_in_span(index):
            return True
        if tag.name is None:
            return before in _BEFORE_MENTION and (after in _AFTER_MENTION or is_foreign)
        return not self._opens_absent(tag) and before + after in _AROUND_MENTION

    def _is_in_span(self, index: int) -> bool:
        """Whether a backtick has opened a code span shortly before a tag."""
        line = self._items.text_before(index, 80).rpartition("\n")[2]
        _, backtick, rest = line.rpartition("`")
        before = line.removesuffix(rest).rstrip("`")[-1:]
        opens_span = before in ("", ">", *_BEFORE_MENTION) and not rest[:1].isspace()
        return bool(backtick) and opens_span

    def _opens_absent(self, tag: Tag) -> bool:
        is_known = opens(tag, Kind.ARGUMENT) and tag.name in self._signature.names
        return is_known and tag.name not in self._given

    def _may_follow_value(self, tag: Tag) -> bool:
        if opens(tag, Kind.ARGUMENT):
            is_taken = self._signature.is_open or tag.name in self._signature.names
            return is_taken and tag.name not in self._given
        return tag.closes and tag.kind in (Kind.CALL, Kind.BLOCK)

    def _may_lack_opener(self, index: int) -> Reading[bool]:
        """Whether the text after a closing tag may be another value, whose opening tag is lost."""
        items, signature = self._items, self._signature
        following = yield from items.skip_space(index)
        text = items.text(index, following + 1)
        space = text[: len(text) - len(text.lstrip())]
        if text.lstrip().startswith("<"):
            return True
        has_room = signature.is_open or not signature.names.issubset(self._given)
        return has_room and ("\n" in space or not text.startswith((*_AFTER_MENTION, ".")))

    def _lacks_closer(self, index: int, tag: Tag, text: str) -> Reading[bool]:
        """Whether a value plainly ends at a tag that should have come after its closing one."""
        if not self._may_follow_value(tag):
            return False
        if not text.endswith("\n"):
            return tag.closes and not text[-1:].isspace() and not _DEBRIS.search(text[-40:])
        if _DEBRIS.search(text[-40:]):
            return False
        if tag.closes:  # a blank line may be where the call's closing tag is missing too
            return tag.kind is Kind.CALL or not text.endswith("\n\n")
        is_mention = (yield from self._items.first_character(index + 1)).isspace()
        return tag.name in self._signature.names and not is_mention


def _is_structure(item: Item) -> bool:
    if isinstance(item, Tag):
        return item.is_marked or (item.closes and item.kind is not Kind.ARGUMENT)
    return isinstance(item, End)
