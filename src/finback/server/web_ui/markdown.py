"""Renders Markdown as the page's elements, a little at a time as an answer grows."""

import re
import time
from dataclasses import dataclass

from markdown_it.tree import SyntaxTreeNode

from finback.server.web_ui.dialect import CLOSERS, DISPLAYED, check_time, parse
from finback.server.web_ui.formulas import formula
from finback.server.web_ui.nodes import Node, element

_LINE_END = re.compile(r"\r\n?|\n")


@dataclass(frozen=True)
class RenderedBlocks:
    """A text's blocks, and how many of them no further text could change.

    The page keeps those, and leaves their lines out of its next request.
    """

    blocks: list[Node]
    settled_blocks: int
    settled_lines: int


def render(text: str, max_cpu_s: float) -> RenderedBlocks:
    """Render a text, or raise `TimeoutError` if that takes this thread over `max_cpu_s`."""
    deadline = time.thread_time() + max_cpu_s
    blocks = SyntaxTreeNode(parse(text, deadline)).children
    lines = _LINE_END.split(text)
    settled_blocks = settled_lines = 0
    for index, block in enumerate(blocks):
        first = block.map[0] if block.map else 0
        # A line that is still growing may yet join the block before it, as "2" does a list.
        if 0 < first < len(lines) - 1 and not lines[first - 1].strip(" \t"):
            settled_blocks, settled_lines = index, first
    return RenderedBlocks(_nodes(blocks, deadline), settled_blocks, settled_lines)


def _nodes(sources: list[SyntaxTreeNode], deadline: float) -> list[Node]:
    nodes: list[Node] = []
    for source in sources:
        check_time(deadline)
        children = _nodes(source.children, deadline)
        nodes += children if source.type == "inline" else [_node(source, children)]
    return nodes


def _node(source: SyntaxTreeNode, children: list[Node]) -> Node:
    match source.type:
        case "text" | "text_special":
            return source.content
        case "code_inline":
            return element("code", [source.content])
        case "fence" | "code_block":
            return element("pre", [element("code", [source.content.removesuffix("\n")])])
        case "math_inline":
            written = source.markup + source.content + CLOSERS[source.markup]
            return formula(source.content, display=source.markup in DISPLAYED) or written
        case "link" | "image":
            # An image becomes a link, since fetching it would tell its server what the URL spells.
            url = str(source.attrs.get("href") or source.attrs.get("src", ""))
            link = {"href": url, "title": url, "target": "_blank", "rel": "noopener noreferrer"}
            return element("a", children or [url], **link)
        case "heading":  # below the page's own headings
            return element(f"h{min(int(source.tag[1]) + 2, 6)}", children)
        case "ordered_list":
            return element("ol", children, start=str(source.attrs.get("start", 1)))
        case "th" | "td" if "style" in source.attrs:  # which the page's policy forbids
            side = str(source.attrs["style"]).removeprefix("text-align:")
            return element(source.tag, children, **{"class": side})
        case _:
            return element(source.tag, children)
