"""Finds the tags of DSML, the markup of tool calls, in a reply as it grows.

    <｜DSML｜tool_calls>
    <｜DSML｜invoke name="get_weather">
    <｜DSML｜parameter name="city" string="true">Paris</｜DSML｜parameter>
    </｜DSML｜invoke>
    </｜DSML｜tool_calls>

`｜DSML｜` counts only as the marker token, never as text that spells it. Whatever does not
become a whole tag is handed on as text.
"""

import re
from dataclasses import dataclass

DSML = "｜DSML｜"

MARK = "\ud800"
"""Stands for the marker token in the scanner's input. Decoded UTF-8 never holds a surrogate."""

_NAME = rf'name="([^"\n{MARK}]{{1,256}})"'
_TAG = re.compile(
    rf"<{MARK}(tool_calls)>"
    rf"|<{MARK}(invoke) {_NAME}>"
    rf'|<{MARK}(parameter) {_NAME}(?: string="(true|false)")?>'
    rf"|</{MARK}(tool_calls|invoke|parameter)>"
)
# A tail that more input could make a tag. A tag is one short line, with one marker.
_UNDECIDED = re.compile(rf"</?(?:{MARK}[^\n{MARK}]{{0,300}})?\Z")


@dataclass(frozen=True)
class Tag:
    """One whole DSML tag, opening or closing."""

    kind: str  # "tool_calls", "invoke" or "parameter", after a "/" if it closes
    text: str  # as the model wrote it
    name: str = ""
    is_string: bool = False


class TagScanner:
    """Splits growing text into tags and plain text, and holds back what may become a tag."""

    def __init__(self) -> None:
        self._held = ""

    def push(self, text: str) -> list[str | Tag]:
        text, done = self._held + text, 0
        items: list[str | Tag] = []
        for match in _TAG.finditer(text):
            items += [_spelled(text[done : match.start()]), _tag(match)]
            done = match.end()
        undecided = _UNDECIDED.search(text, done)
        end = undecided.start() if undecided else len(text)
        self._held = text[end:]
        return [item for item in [*items, _spelled(text[done:end])] if item]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return _spelled(held)


def _tag(match: re.Match[str]) -> Tag:
    kind, *attributes = filter(None, match.groups())
    return Tag(
        kind=f"/{kind}" if match[0].startswith("</") else kind,
        text=_spelled(match[0]),
        name=attributes[0] if attributes else "",
        is_string=attributes[1:] == ["true"],
    )


def _spelled(text: str) -> str:
    return text.replace(MARK, DSML)
