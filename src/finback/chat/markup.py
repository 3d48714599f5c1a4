"""Finds the tags of DSML, the markup of tool calls, in a reply as it grows.

    <｜DSML｜tool_calls>
    <｜DSML｜invoke name="get_weather">
    <｜DSML｜parameter name="city" string="true">Paris</｜DSML｜parameter>
    </｜DSML｜invoke>
    </｜DSML｜tool_calls>

V4.1 has a space after each marker, and `calls` for `tool_calls`.

`｜DSML｜` counts only as the marker token, never as text that spells it. Every marker becomes a
`Tag`, however damaged. This module says what a tag looks like, and its readers say what it means.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from enum import Enum, auto

DSML = "｜DSML｜"

MARK = "\ud800"
"""Stands for the marker token in the scanner's input. Decoded UTF-8 never holds a surrogate."""


class Kind(Enum):
    BLOCK = auto()
    CALL = auto()
    ARGUMENT = auto()


Spellings = Mapping[Kind, str]
"""What follows the marker in each kind of tag."""

_EARLIER_BLOCKS = ("tool_calls", "function_calls")  # the words of V4 and of the models before it
_COMMON_WORDS = ("calls", "parameter")  # ordinary XML has tags that are close to these

_ATTRIBUTE = re.compile(
    rf""" {{1,4}}(\w{{1,12}}) ?= ?"""
    rf"""("[^"\n{MARK}]{{0,256}}"|'[^'\n{MARK}]{{0,256}}'|[\w.-]{{1,64}})"""
)
_UNMARKED = r"[\w｜| ]{0,30}"
_BEFORE_MARK = r"(?:</?[｜|]{0,2})?"
_TAG = re.compile(
    rf"{_BEFORE_MARK}{MARK}[/｜|]? ?(?P<word>[\w▁-]{{0,30}})"
    rf"(?P<rest>(?P<attributes>(?:{_ATTRIBUTE.pattern}){{0,2}})[ ｜|]?/?>)?"
    rf"|</?(?P<unmarked>{_UNMARKED})>"
)
# A tail that more input could make a tag. A tag is one short line, with at most one marker.
_UNDECIDED = re.compile(rf"(?:{_BEFORE_MARK}{MARK}[^\n{MARK}]{{0,640}}|</?{_UNMARKED})\Z")
# A tag of a call or an argument that has lost its marker, or has an imitation in its place.
_BARE = re.compile(
    rf"<(?P<slash>/?)(?!{DSML})[｜| ]{{0,2}}(?:DSML[｜| ]{{0,3}})?(?P<word>invoke|parameter)"
    rf"(?P<attributes>(?:{_ATTRIBUTE.pattern}){{0,2}}) ?(?P<end>/?)>"
)


@dataclass(frozen=True)
class Tag:
    """One DSML tag, opening or closing, or what is left of one."""

    text: str  # as the model wrote it
    kind: Kind | None = None  # the kind that its word is closest to, if any
    closes: bool = False
    name: str | None = None  # only an opening tag of a call or an argument has one
    is_string: bool | None = None  # None if the attribute is missing or has another value
    is_marked: bool = True  # it has the marker token
    is_whole: bool = False  # it reaches its ">", and all before that could be read
    is_exact: bool = False  # it is spelt as the prompt teaches

    @property
    def is_self_closing(self) -> bool:
        return self.text.endswith("/>")


@dataclass(frozen=True)
class BareTag:
    """A tag without the marker. It stays in the text, since ordinary XML may look the same."""

    kind: Kind
    closes: bool
    name: str | None
    is_typed: bool  # it has a `string` attribute
    is_self_closing: bool
    starts_line: bool
    start: int
    end: int


def bare_tags(text: str) -> Iterator[BareTag]:
    """Yield what may be tags of calls and arguments that have lost their marker."""
    for match in _BARE.finditer(text):
        attributes = _attributes(match["attributes"]) or {}
        before = text[max(0, match.start() - 40) : match.start()]
        yield BareTag(
            Kind.CALL if match["word"] == "invoke" else Kind.ARGUMENT,
            closes=bool(match["slash"]),
            name=attributes.get("name"),
            is_typed="string" in attributes,
            is_self_closing=bool(match["end"]),
            starts_line=before.rstrip(" \t").endswith("\n"),
            start=match.start(),
            end=match.end(),
        )


class TagScanner:
    """Splits growing text into tags and plain text, and holds back what may become a tag."""

    def __init__(self, spellings: Spellings) -> None:
        self._spellings = spellings
        self._kinds = {word.strip(): kind for kind, word in spellings.items()}
        self._kinds |= dict.fromkeys(_EARLIER_BLOCKS, Kind.BLOCK)
        self._held = ""

    def push(self, text: str, *, final: bool = False) -> list[str | Tag]:
        """Return the items that `text` completes. With `final`, nothing is held back."""
        text, done = self._held + text, 0
        undecided = None if final else _UNDECIDED.search(text)
        end = undecided.start() if undecided else len(text)
        items: list[str | Tag] = []
        for match in _TAG.finditer(text):
            if match.end() > end:
                if not match["rest"]:
                    break
                undecided = _UNDECIDED.search(text, match.end())
                end = undecided.start() if undecided else len(text)
            is_marked = match["unmarked"] is None
            items.append(text[done : match.start()])
            items.append(self._marked(match) if is_marked else self._unmarked(match))
            done = match.end()
        self._held = text[end:]
        return [item for item in [*items, text[done:end]] if item]

    def finish(self, *, cut_off: bool) -> list[str | Tag]:
        """Return what was held back at the end of the reply, which may be half a tag."""
        items = self.push("", final=True)
        match items:
            case [Tag() as tag, str(rest)] if cut_off or rest.startswith(" name="):
                return [Tag(tag.text + rest, tag.kind, tag.closes)]
        if items and isinstance(last := items[-1], str) and (half := re.search(r"</?\Z", last)):
            items[-1:] = [last[: half.start()], Tag(half[0], closes=True, is_marked=False)]
        return [item for item in items if item]

    def _marked(self, match: re.Match[str]) -> Tag:
        text = match[0].replace(MARK, DSML)
        kind = self._kind(match["word"].lower())
        closes = "/" in match.string[match.start() : match.start("word")]
        attributes = _attributes(match["attributes"]) if match["rest"] else None
        if attributes is None:
            return Tag(text, kind, closes)
        name, string = attributes.get("name"), attributes.get("string")
        if name is not None:
            closes = False
            if kind not in (Kind.CALL, Kind.ARGUMENT):
                kind = Kind.CALL if string is None else Kind.ARGUMENT
        is_string = {"true": True, "false": False}.get((string or "").lower())
        is_exact = kind is not None and text == self._spelling(kind, closes, name, is_string)
        return Tag(text, kind, closes, name, is_string, is_whole=True, is_exact=is_exact)

    def _unmarked(self, match: re.Match[str]) -> str | Tag:
        """Return a tag that lacks only its marker token. Any other, such as HTML's, is text."""
        word = re.sub("DSML|[｜| ]", "", match["unmarked"])
        close = get_close_matches(word, self._kinds, 1, 0.85)
        if not close or (close[0] in _COMMON_WORDS and word != close[0]):
            return match[0]
        closes = match[0].startswith("</")
        return Tag(match[0], self._kinds[close[0]], closes, is_marked=False, is_whole=True)

    def _kind(self, word: str) -> Kind | None:
        close = [known for known in self._kinds if word and known.startswith(word)]
        close = close or get_close_matches(word, self._kinds, 1)
        return self._kinds[close[0]] if close else None

    def _spelling(self, kind: Kind, closes: bool, name: str | None, is_string: bool | None) -> str:
        word = f"{DSML}{self._spellings[kind]}"
        if closes:
            return f"</{word}>"
        if kind is Kind.BLOCK:
            return f"<{word}>"
        if kind is Kind.CALL:
            return f'<{word} name="{name}">'
        return f'<{word} name="{name}" string="{"true" if is_string else "false"}">'


def _attributes(text: str) -> dict[str, str] | None:
    """Return a tag's `name` and `string`, or None if it has anything else.

    A tag that breaks off runs into its value, so nothing that looks like a value is accepted.
    """
    found: dict[str, str] = {}
    for key, written in _ATTRIBUTE.findall(text):
        is_quoted = written[0] in "\"'"
        value = written[1:-1] if is_quoted else written
        known = [word for word in ("name", "string", "type") if word.startswith(key.lower())]
        known = known or get_close_matches(key.lower(), ("name", "string"), 1, 0.5)
        if not known:
            return None
        meaning = "name" if known[0] == "name" else "string"
        if meaning == "name":
            is_sound = bool(value)
        else:
            is_sound = bool(re.fullmatch(r"[\w|]*" if is_quoted else "true|false", value))
        if meaning in found or not is_sound:
            return None
        found[meaning] = value
    return found
