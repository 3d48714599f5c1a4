"""The form in which the page gets rendered text: plain data, since it never parses HTML."""

from collections.abc import Iterable
from typing import TypedDict


class Element(TypedDict):
    """One element of the page. A string among its children is always text."""

    tag: str
    attributes: dict[str, str]
    children: list["Element | str"]


Node = Element | str


def element(tag: str, children: Iterable[Node] = (), /, **attributes: str) -> Element:
    return {"tag": tag, "attributes": attributes, "children": list(children)}
