"""Reads tool calls from their markup, and writes each one's arguments as a JSON object.

Text that has been written cannot be taken back, so the closing brace is the one commitment. It is
written only after what follows the call has ruled out any other reading.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from finback.chat.lookahead import (
    End,
    Items,
    Reading,
    UnreadableError,
    closes_exactly,
    is_marked,
    opens,
    text_of,
)
from finback.chat.markup import Kind, Tag, bare_tags
from finback.chat.signature import ANY_TYPE, Signatures, json_type
from finback.chat.values import Closer, Value, ValueReader, parse_json, read_json

_WRAPPERS = ("arguments", "args", "input", "parameters", "params")


@dataclass(frozen=True)
class Began:
    name: str


@dataclass(frozen=True)
class Ended:
    pass


CallEvent = Began | str | Ended
"""A call begins, gains some of its JSON between the braces, or ends."""


def read_calls(
    items: Items, index: int, signatures: Signatures, emit: Callable[[CallEvent], None]
) -> Reading[int]:
    """Read the run of calls that opens at `index`, and return the index after its layout.

    Raises `UnreadableError` at the first call that is incomplete or ambiguous.
    """
    while True:
        index = yield from _CallReader(items, index, signatures, emit).read()
        following = yield from items.skip_space(index)
        if not opens(items[following], Kind.CALL):
            return index
        index = following


class _CallReader:
    """Reads one call.

    Sound markup is passed on as written. After any repair, or a quotation of tags, the call must
    fit its tool's schema.
    """

    def __init__(
        self, items: Items, index: int, signatures: Signatures, emit: Callable[[CallEvent], None]
    ) -> None:
        tag = items[index]
        assert isinstance(tag, Tag)
        assert tag.name is not None
        self._items = items
        self._index = index + 1
        self._tag = tag
        self._name = tag.name
        self._signatures = signatures
        self._signature = signatures[tag.name]
        self._emit = emit
        self._given: dict[str, str] = {}  # each argument's JSON type
        self._values = ValueReader(items, self._signature, self._given, signatures)
        self._is_repaired = not tag.is_exact
        self._lacks_closer = False  # some argument's closing tag is missing
        self._has_spare_closer = False

    def read(self) -> Reading[int]:
        items = self._items
        self._check_name(self._tag)
        self._emit(Began(self._name))
        if any(f" {name}=" in self._tag.text for name in self._signature.names - {"name"}):
            raise UnreadableError  # an argument is written as an attribute
        if not self._tag.is_self_closing:
            yield from self._skip_doubled_opener()
            first = yield from items.peek(self._index)
            if isinstance(first, str) and first.lstrip().startswith("{"):
                yield from self._read_body()
        while True:
            index = yield from items.skip_space(self._index)
            item = items[index]
            if opens(item, Kind.ARGUMENT):
                yield from self._read_argument(index, item)
            elif self._given and is_marked(item) and item.closes and item.kind is Kind.ARGUMENT:
                self._has_spare_closer = self._is_repaired = True
                self._index = index + 1
            else:
                break
        yield from self._read_closers()
        self._check_fit()
        self._emit(Ended())
        following = yield from items.peek(self._index)
        return len(items.sampled) - 1 if isinstance(following, End) else self._index

    def _check_name(self, tag: Tag) -> None:
        if not tag.is_exact and tag.name not in self._signatures:
            raise UnreadableError

    def _check_fit(self) -> None:
        signature = self._signature
        if self._is_repaired and not signature.fits(self._given):
            raise UnreadableError
        if self._has_spare_closer:  # it may close an empty string whose opening tag is lost
            absent = signature.names - self._given.keys()
            if self._lacks_closer or any("string" in signature.types(name) for name in absent):
                raise UnreadableError

    def _skip_doubled_opener(self) -> Reading[None]:
        while True:
            index = yield from self._items.skip_space(self._index)
            item = self._items[index]
            if not opens(item, Kind.CALL) or item.name != self._name:
                return
            if self._signature.fits({}):
                raise UnreadableError  # one call, or two of which the first has no arguments
            self._index, self._is_repaired = index + 1, True

    def _read_body(self) -> Reading[None]:
        """Read arguments that are written as one JSON object, without tags."""
        end = yield from read_json(self._items, self._index)
        if end is None:
            raise UnreadableError
        following = self._items[end]
        if isinstance(following, Tag) and following.kind is Kind.ARGUMENT:
            raise UnreadableError  # the object is one argument, whose opening tag is lost
        self._write_members(self._items.text(self._index, end))
        self._index = end

    def _read_argument(self, index: int, tag: Tag) -> Reading[None]:
        name, signature = tag.name, self._signature
        assert name is not None
        is_wrapper = self._is_wrapper(name)
        is_damaged = not tag.is_exact and not tag.text.endswith(f' name="{name}">')
        if name in self._given or tag.is_self_closing or signature.is_misspelt(name, self._given):
            raise UnreadableError
        is_foreign = name not in signature.names and not is_wrapper
        if is_foreign and (is_damaged or not (tag.is_exact or signature.is_open)):
            raise UnreadableError
        self._is_repaired = self._is_repaired or is_damaged
        key = f"{', ' if self._given else ''}{_quoted(name)}: "
        is_string = signature.types(name) == {"string"} if tag.is_string is None else tag.is_string
        self._given[name] = "string"
        if not is_wrapper:
            self._emit(f'{key}"' if is_string else key)
        start = yield from self._value_start(index, tag)
        if is_wrapper:
            value = yield from self._read_held(start)
            if name == "arguments" or _object_in(value.text) is not None:
                del self._given[name]
                self._write_members(value.text)
            else:
                self._emit(key + self._typed(name, tag, value.text))
        elif is_string:
            value = yield from self._values.read(start, lambda s: self._emit(_quoted(s)[1:-1]))
            self._emit('"')
        else:
            value = yield from self._read_held(start)
            self._emit(self._typed(name, tag, value.text))
        if is_damaged and tag.is_string is None and not value.text:
            raise UnreadableError  # the value may have been written as the attribute
        self._index = value.end
        if value.quotes_tags or value.closer is not Closer.EXACT:
            self._is_repaired = True
        self._lacks_closer = self._lacks_closer or value.closer is Closer.MISSING

    def _value_start(self, index: int, tag: Tag) -> Reading[int]:
        """Return the index after an argument's opening tag, which may be doubled."""
        again = yield from self._items.skip_space(index + 1)
        if self._items[again] != tag:
            return index + 1
        if (yield from self._items.first_character(again + 1)).isspace():
            raise UnreadableError  # the value may begin by quoting its own tag
        self._is_repaired = True
        return again + 1

    def _read_held(self, start: int) -> Reading[Value]:
        """Read a value that may be JSON, which is written only once it is whole."""
        end = yield from read_json(self._items, start)
        if end is not None:
            text, tag = self._items.text(start, end), self._items[end]
            following = tag if isinstance(tag, End) else (yield from self._items.peek(end + 1))
            if closes_exactly(tag, Kind.ARGUMENT) and not isinstance(following, str):
                return Value(text, end + 1, Closer.EXACT)
            if text.rstrip().endswith(("}", "]")) and is_marked(tag) and tag.name is not None:
                return Value(text.removesuffix("\n"), end, Closer.MISSING)
        return (yield from self._values.read(start, lambda _: None))

    def _typed(self, name: str, tag: Tag, text: str) -> str:
        """Return a value as JSON, and note its type. JSON is left as it is, to keep its digits."""
        try:
            kind = None if tag.is_string else json_type(parse_json(text))
        except ValueError:
            kind = None
        types = self._signature.types(name)
        if tag.is_string is None and types != ANY_TYPE:
            is_json, is_raw = kind in types, "string" in types
            if is_json == is_raw:
                raise UnreadableError
            kind = kind if is_json else None
        if tag.is_string is False and kind is None:
            self._is_repaired = True  # what was announced as JSON is taken as a string
        self._given[name] = kind or "string"
        return _quoted(text) if kind is None else text

    def _is_wrapper(self, name: str) -> bool:
        """Whether a name can only be one that the model put around the real arguments."""
        signature = self._signature
        if name not in _WRAPPERS or name in signature.names:
            return False
        return not signature.fits({**self._given, name: "object"})

    def _write_members(self, text: str) -> None:
        """Write the members of a JSON object as arguments, without any wrappers around them."""
        found = _object_in(text)
        while found is not None:
            text, members = found
            names = list(members)
            if members.get("name") == self._name and "name" not in self._signature.names:
                names.remove("name")
            if len(names) != 1 or not self._is_wrapper(names[0]):
                break
            found = _object_in(json.dumps(members[names[0]]))
        if found is None or members.keys() & self._given.keys():
            raise UnreadableError
        if members:
            self._emit((", " if self._given else "") + text.strip()[1:-1].strip())
        self._given.update((name, json_type(value)) for name, value in members.items())
        self._is_repaired = True

    def _read_closers(self) -> Reading[None]:
        """Read the tags after the last argument, and check that the call is over."""
        items = self._items
        closed: list[Kind | None] = []
        is_sure = self._tag.is_self_closing  # an undamaged tag has closed the call
        while True:
            index = yield from items.skip_space(self._index)
            item = items[index]
            if not isinstance(item, Tag) or item.name is not None:
                break
            if not item.is_whole:
                following = yield from items.peek(index + 1)
                is_cut = isinstance(following, End) and following.cut_off
                if not is_cut and (not item.closes or isinstance(following, str)):
                    raise UnreadableError
            if item.kind is Kind.ARGUMENT and not (is_sure and item.closes):
                raise UnreadableError
            if self._lacks_closer and item.closes and {item.kind, Kind.BLOCK} & set(closed):
                raise UnreadableError  # the earlier of the two may be part of the value
            if not closed and not closes_exactly(item, Kind.CALL):
                self._is_repaired = True
            is_sure = is_sure or (item.closes and item.is_exact)
            closed = [*closed[-2:], item.kind]
            self._index = index + 1
        self._is_repaired = self._is_repaired or not closed
        if isinstance(item, End):
            if item.cut_off and not is_sure:
                raise UnreadableError
        elif opens(item, Kind.CALL):
            if not is_sure:
                self._check_name(item)
        else:
            is_closed = (closed or is_sure) and not self._lacks_closer
            if isinstance(item, Tag) or not is_closed:
                raise UnreadableError
            if (yield from self._goes_on(index, in_block=Kind.BLOCK not in closed)):
                raise UnreadableError

    def _goes_on(self, index: int, *, in_block: bool) -> Reading[bool]:
        """Whether the text after a call may be part of this call, or of another that is damaged."""
        items, start = self._items, index
        lacks_arguments = not self._given and bool(self._signature.names)
        first = text_of(items[start]).lstrip()[:1]
        if first == "{" and (in_block or lacks_arguments):
            return True
        while not isinstance(item := (yield from items.wait(index)), End):
            if opens(item, Kind.CALL):
                break
            if in_block and closes_exactly(item, Kind.CALL) and items.starts_line(index):
                return True
            if in_block and lacks_arguments and closes_exactly(item, Kind.BLOCK):
                return True
            if is_marked(item) and item.kind is Kind.ARGUMENT:
                is_in_span = items.text_before(index, 1) == "`"
                if not is_in_span or (yield from items.first_character(index + 1)) != "`":
                    return True
            index += 1
        return any(
            self._values.may_be_structure(tag)
            for tag in bare_tags(items.text(start, index).lstrip())
            if tag.start == 0 or (in_block and tag.starts_line)
        )


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _object_in(text: str) -> tuple[str, dict[str, Any]] | None:
    """Return the text and members of a JSON object, even one encoded again as a JSON string."""
    try:
        value = parse_json(text)
        if isinstance(value, str):
            text, value = value, parse_json(value)
            text.encode()  # an escape may have stood for half a surrogate pair
        if not isinstance(value, dict):
            return None
        pairs = json.loads(text, object_pairs_hook=list)
    except (ValueError, RecursionError):
        return None
    return (text, value) if len(pairs) == len(value) else None
