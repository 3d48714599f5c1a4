"""Finds the patterns that would exhaust the grammar engine, before a reply depends on them.

llguidance builds a pattern's automaton only as text arrives. That happens in the engine's thread,
where a failure comes after the request was accepted and where every other sequence waits.
"""

import random
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from llguidance import LLMatcher

from finback.chat.schema import Schema, subschemas
from finback.chat.tokenizer import Tokenizer
from finback.core.errors import RequestError

MAX_REPEATS = 10_000
"""The most repetitions that a pattern may demand. The engine spells out forced text at once."""

_REHEARSED_TOKENS = 32
_SYNTAX = re.compile(r"\\[pPxu]\{\w*\}|\\.|\[(?:\\.|[^\]\\])*+\]?|\{(\d+)[,\d]*\}|.", re.DOTALL)


def counted_strings(schema: Schema) -> Iterator[dict[str, Any]]:
    """Yield a schema for each string whose pattern involves counting, which is what can explode.

    A pattern that demands too many repetitions is refused on the spot.
    """
    for node in subschemas(schema):
        lengths = {key: node[key] for key in ("minLength", "maxLength") if key in node}
        keyed = node.get("patternProperties")
        for pattern in [node.get("pattern"), *(keyed if isinstance(keyed, dict) else ())]:
            if not isinstance(pattern, str):
                continue
            if _repeats(pattern) > MAX_REPEATS:
                raise RequestError(
                    f"Cannot enforce the pattern {pattern!r}: "
                    f"it demands more than {MAX_REPEATS} repetitions."
                )
            if lengths or "{" in pattern:
                yield {"type": "string", "pattern": pattern, **lengths}


def _repeats(pattern: str) -> int:
    """Return the largest product of the least counts of nested repetitions."""
    groups = [1]  # the largest product so far in each open group
    last = 1  # that of the item to which a count would apply
    for match in _SYNTAX.finditer(pattern):
        if match[1]:
            last = min(last * max(int(match[1][:10]), 1), MAX_REPEATS + 1)
        elif match[0] == ")" and len(groups) > 1:
            last = groups.pop()
        else:
            last = 1
            if match[0] == "(":
                groups.append(1)
        groups[-1] = max(groups[-1], last)
    return max(groups)


def rehearse(matcher: LLMatcher, tokenizer: Tokenizer) -> None:
    """Feed the matcher of a JSON string some tokens that it allows. It keeps any error."""
    source = random.Random(0)
    for _ in range(_REHEARSED_TOKENS):
        mask = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        allowed = np.unpackbits(mask, bitorder="little").nonzero()[0]
        if matcher.is_stopped() or not len(allowed):
            return
        sample = [int(allowed[source.randrange(len(allowed))]) for _ in range(8)]
        # A quotation mark would end the string, and a long token gets further into it.
        spellings = {token: tokenizer.token_bytes(token) for token in sample}
        matcher.consume_token(
            max(sample, key=lambda t: (b'"' not in spellings[t], len(spellings[t])))
        )
