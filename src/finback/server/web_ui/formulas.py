"""LaTeX as MathML, which browsers draw by themselves."""

import html
import re
from xml.etree import ElementTree

from latex2mathml.converter import convert_to_element

from finback.server.web_ui.nodes import Element, Node, element

MAX_LENGTH = 4096

# A few lines of macros can expand to billions of symbols.
_DEFINITION = re.compile(r"\\(def|newcommand|newenvironment|DeclareMathOperator)(?![A-Za-z])")
# latex2mathml knows this environment only by another name.
_ALIGNED = re.compile(r"(\\begin|\\end)\{aligned\}")
# It also spells symbols as character references, within text that is otherwise literal.
_REFERENCE = re.compile(r"&#x[0-9A-Fa-f]{1,6};")
# LaTeX can also set `href`, `style` and `class`, with which an answer could dress up as the page.
_ATTRIBUTES = frozenset(
    {
        *("accent", "accentunder", "columnalign", "display", "displaystyle", "fence", "form"),
        *("largeop", "linebreak", "linethickness", "lspace", "mathcolor", "mathvariant"),
        *("maxsize", "minsize", "movablelimits", "notation", "rspace", "scriptlevel"),
        *("separator", "stretchy", "width"),
    }
)


def formula(latex: str, *, display: bool) -> Element | None:
    """Return a formula's `math` element, or None if it cannot be converted."""
    if len(latex) > MAX_LENGTH or _DEFINITION.search(latex):
        return None
    latex = _ALIGNED.sub(r"\1{align*}", latex)
    try:
        return _element(convert_to_element(latex, display="block" if display else "inline"))
    except Exception:  # its errors have no common base, and bad LaTeX also raises built-in ones
        return None


def _element(source: ElementTree.Element) -> Element:
    text = _REFERENCE.sub(lambda found: html.unescape(found[0]), source.text or "")
    children: list[Node] = [text] if text else []
    children += map(_element, source)
    attributes = {name: value for name, value in source.items() if name in _ATTRIBUTES}
    if source.tag == "mi" and len(text) > 1:
        attributes["class"] = "function"  # or `\sin x` would read "sinx"
    return element(source.tag, children, **attributes)
