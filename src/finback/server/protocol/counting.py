"""Counts a request's tokens: roughly before it is validated, and how far on the counting routes."""

import sys
from typing import Any

from pydantic import BeforeValidator

from finback.chat.history import holds_parts
from finback.chat.length import OversizeError, Tally, TokenLimit
from finback.server.http.admission import Ticket
from finback.server.http.body import LARGE_BYTES

MAX_COUNTED_TOKENS = 2**20
"""The most tokens that are counted or decoded, if the context is shorter."""

MAX_MESSAGES = 2**14
MAX_PARTS = 2**15
MAX_TOOLS = 2**12

_LISTS_OF_PARTS = frozenset(
    {"content", "input_examples", "output", "source", "summary", "tool_calls", "tools"}
)
_TEXTS = ("text", "input_text", "output_text")
_CALLS_AND_RESULTS = ("function_call", "function_call_output", "tool_use", "tool_result")


def counting_limit(ticket: Ticket, size: int) -> TokenLimit:
    """Return how far to count a request of `size` bytes. A large one must fit the context.

    Clients ask by how much a text is too long, so a smaller body is counted beyond the context.
    """
    if size > LARGE_BYTES:
        return ticket.limit
    return TokenLimit(max(ticket.limit.tokens, MAX_COUNTED_TOKENS), ticket.ctx)


def check_turns(turns: object, limit: TokenLimit) -> None:
    """Refuse a history with too many parts or plainly too many tokens, in any protocol's raw JSON.

    Validating a tiny message takes a hundred times its size. What is malformed counts as nothing.
    """
    if not isinstance(turns, list):
        return
    if len(turns) > MAX_MESSAGES:
        raise OversizeError(
            limit.ctx, f"The request has {len(turns)} messages, and may have {MAX_MESSAGES}."
        )
    if _count_parts(turns, MAX_PARTS + len(turns)) - len(turns) > MAX_PARTS:
        raise OversizeError(limit.ctx, f"The messages may have {MAX_PARTS} parts and calls in all.")
    tally = Tally(limit, longest_token=sys.maxsize)  # which leaves characters uncounted
    previous = None
    for turn in turns:
        if not isinstance(turn, dict):
            return  # validation stops here too
        role = turn.get("role")
        _count_tokens(turn, tally)
        if role in ("user", "assistant") and turn.get("type") in (None, "message"):
            if (previous, role) == ("user", "assistant"):
                tally.add(tokens=2)  # for its markers
            previous = role
            content = turn.get("content")
            parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
            for part in parts:
                if isinstance(part, dict):
                    _count_tokens(part, tally)


def _count_tokens(item: dict[str, object], tally: Tally) -> None:
    kind, text = item.get("type"), item.get("text")
    if kind in _CALLS_AND_RESULTS:
        tally.add(tokens=3)  # for its tags
        if kind == "tool_result" and not holds_parts(item.get("content")):
            tally.add_value(item.get("content"))
    elif kind in _TEXTS and isinstance(text, str) and text and not text.isspace():
        # A blank line or a marker follows each text, and only punctuation shares a token with it.
        tally.add(tokens=2 if text[-1].isalnum() else 1)


def _count_parts(items: list[Any], enough: int) -> int:
    """Count items and all the parts within them, no further than just past `enough`."""
    count = len(items)
    for item in items:
        if count > enough:
            break
        if not isinstance(item, dict):
            continue
        is_result = item.get("role") in ("tool", "function") or item.get("type") == "tool_result"
        for key in _LISTS_OF_PARTS & item.keys():
            inner = item[key]
            if key == "source" and isinstance(inner, dict):
                inner = inner.get("content")
            # A result that is plain JSON becomes one text, however long its list.
            is_data = (is_result or key == "output") and not holds_parts(inner)
            if isinstance(inner, list) and not is_data:
                count += _count_parts(inner, enough - count)
    return count


def _at_most(most: int, what: str) -> BeforeValidator:
    def check(given: object) -> object:
        if isinstance(given, list) and _count_parts(given, most) > most:
            raise ValueError(f"a request may have at most {most} {what}")
        return given

    return BeforeValidator(check)


FEW_TOOLS = _at_most(MAX_TOOLS, "tools, counting those in namespaces and their examples")
FEW_PARTS = _at_most(MAX_PARTS, "blocks here")
