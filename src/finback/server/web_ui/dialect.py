"""The Markdown that models write: CommonMark with tables and formulas, and without HTML.

CommonMark takes away some characters that a model means literally. The rules here keep them.
"""

import re
import time
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from mdit_py_plugins.dollarmath import dollarmath_plugin

CLOSERS = {"$": "$", r"\(": r"\)", "$$": "$$", r"\[": r"\]"}
"""The delimiter that closes a formula, for each that opens one."""

DISPLAYED = ("$$", r"\[")

_SAFE_URL = re.compile(r"https?://|mailto:", re.IGNORECASE)
_PATH = re.compile(r"\b[A-Za-z]:\\|\\\\[\w.$-]+\\|[\w.%~]\\[^\W_]")
_MAX_PATH_LENGTH = 260
_PATH_SEPARATOR = re.compile(r"\\(_+|\*(?!\*))?")
_OPERATOR = re.compile(r"(?<=[A-Za-z0-9)\]])\*{1,2}(?=[A-Za-z0-9(])|\\\n")


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return _SAFE_URL.match(url) is not None


def parse(text: str, deadline: float) -> list[Token]:
    """Parse a text, or raise `TimeoutError` once `time.thread_time` passes `deadline`."""

    def watch_the_time(*_: Any) -> bool:
        check_time(deadline)
        return False

    # Each call has its own parser, because the one that finds bare links is not thread-safe.
    parser = _Parser("js-default", {"linkify": True})
    assert parser.linkify is not None
    parser.linkify.set({"fuzzy_link": False, "fuzzy_email": False})  # `setup.py` is no address
    parser.use(dollarmath_plugin, allow_space=False, allow_digits=False)  # prices stay text
    # Without `newline`, a paragraph's lines keep their indentation. A `reference` would reach
    # across blocks, which are parsed apart. `_display_lines` stands in for `math_block`.
    parser.disable(["newline", "reference", "math_block"])
    parser.block.ruler.before("table", "time", watch_the_time, {"alt": ["paragraph"]})
    parser.block.ruler.after("fence", "display", _display_lines, {"alt": ["paragraph"]})
    parser.inline.ruler.before("text", "time", watch_the_time)
    parser.inline.ruler.before("math_inline", "delimited", _delimited_formula)
    parser.inline.ruler.before("escape", "path", _windows_path)
    parser.inline.ruler.before("escape", "operator", _operator)
    return parser.parse(text)


def check_time(deadline: float) -> None:
    if time.thread_time() > deadline:
        raise TimeoutError


def _display_lines(state: StateBlock, first: int, stop: int, silent: bool) -> bool:
    """Keep a displayed formula's lines together, though one may look like a list's or a rule.

    The plugin's rule needs a blank line before the formula, which models often leave out.
    """

    def line(index: int) -> str:
        return state.src[state.bMarks[index] + state.tShift[index] : state.eMarks[index]]

    opener = line(first)[:2]
    if opener not in DISPLAYED or state.is_code_block(first):
        return False
    closer = CLOSERS[opener]
    if closer in line(first)[2:]:
        return False
    for last in range(first + 1, stop):
        if closer in line(last):
            break
        if state.isEmpty(last) or line(last).startswith(opener):
            return False
    else:
        return False
    if not silent:
        state.line = last + 1
        state.push("paragraph_open", "p", 1).map = [first, state.line]
        content = state.push("inline", "", 0)
        content.content = "\n".join(map(line, range(first, state.line)))
        content.children = []
        state.push("paragraph_close", "p", -1)
    return True


def _delimited_formula(state: StateInline, silent: bool) -> bool:
    r"""Read `\(a\)`, `\[a\]` or `$$ a $$`, which the plugin does not find in a paragraph."""
    start = state.pos + 2
    opener = state.src[state.pos : start]
    if opener not in CLOSERS or start > state.posMax:
        return False
    closer = CLOSERS[opener]
    end = state.src.find(closer, start, state.posMax)
    if end < 0:
        return _keep(state, opener, silent)
    if not silent:
        token = state.push("math_inline", "math", 0)
        token.content, token.markup = state.src[start:end], opener
    state.pos = end + len(closer)
    return True


def _windows_path(state: StateInline, silent: bool) -> bool:
    r"""Keep the backslashes of `C:\logs\*.txt`, which would count as escapes."""
    separator = _PATH_SEPARATOR.match(state.src, state.pos, state.posMax)
    if separator is None:
        return False
    before = state.src[max(0, state.pos - _MAX_PATH_LENGTH) : state.pos].rpartition("\n")[2]
    word = state.src[state.pos : state.pos + _MAX_PATH_LENGTH].split(maxsplit=1)[0]
    return _PATH.search(before + word) is not None and _keep(state, separator[0], silent)


def _operator(state: StateInline, silent: bool) -> bool:
    """Keep the asterisks of `2*a*b` and `x**2`, and the backslash that continues a command."""
    operator = _OPERATOR.match(state.src, state.pos, state.posMax)
    return operator is not None and _keep(state, operator[0], silent)


def _keep(state: StateInline, text: str, silent: bool) -> bool:
    if not silent:
        state.pending += text
    state.pos += len(text)
    return True
