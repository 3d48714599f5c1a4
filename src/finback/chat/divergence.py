"""Explains a prefix cache miss: where a prompt diverged from the cached one, and likely why.

All that it knows of the cached prompt is a few tokens from the place where the two differ.
"""

from bisect import bisect_right
from collections.abc import Sequence
from types import MappingProxyType

from finback.chat.outline import (
    EFFORT_HEADING,
    FORMAT_HEADING,
    SYSTEM,
    TOOLS_HEADING,
    USER,
    Part,
    Section,
)
from finback.chat.prompt import Prompt
from finback.chat.tokenizer import Tokenizer

_USUAL_CAUSES = MappingProxyType(
    {
        Part.EFFORT: "changed effort",
        Part.SYSTEM: "changed system prompt",
        Part.TOOLS: "changed tools",
        Part.FORMAT: "changed response format",
        Part.LATER_SYSTEM: "changed system message",
        Part.USER: "edited turn",
        Part.RESULTS: "changed tool result",
        Part.REASONING: "edited reasoning",
        Part.ANSWER: "edited turn",
        Part.CALLS: "call re-serialised",
    }
)
_HEADINGS = (
    (EFFORT_HEADING, Part.EFFORT),
    (TOOLS_HEADING, Part.TOOLS),
    (FORMAT_HEADING, Part.FORMAT),
)
_REPLY_PARTS = (Part.REASONING, Part.ANSWER, Part.CALLS)


def explain_divergence(
    tokenizer: Tokenizer, prompt: Prompt, position: int, instead: Sequence[int]
) -> str:
    """Name the part of `prompt` that holds `position`, and the likely cause of a change there.

    `instead` is the tokens that the cached prompt had from `position` on. The result goes into the
    log, so it quotes nothing from either prompt.
    """
    section = prompt.outline[bisect_right(prompt.outline, position, key=lambda s: s.start) - 1]
    if position > 1 and instead[0] == tokenizer.marker_id(SYSTEM):
        cause: str | None = "system message removed"
    elif section.part in _REPLY_PARTS:
        cause = _in_a_reply(tokenizer, prompt, position, instead)
    elif section.turn <= 1 and section.part is not Part.LATER_SYSTEM:
        cause = _at_the_opening(tokenizer, prompt, section, position, instead)
    else:
        cause = None
    return f"in {section} (likely cause: {cause or _USUAL_CAUSES[section.part]})"


def _at_the_opening(
    tokenizer: Tokenizer, prompt: Prompt, section: Section, position: int, instead: Sequence[int]
) -> str | None:
    """Return the cause of a divergence before or in the first user turn, if it is evident."""
    parts = {each.part for each in prompt.outline}
    for heading, part in _HEADINGS:
        if part not in parts and heading in tokenizer.decode(instead):  # the part was removed
            return _USUAL_CAUSES[part]
    # A heading's first token may also end the text before it, as ".\n\n" does.
    if position == section.start and tokenizer.marker_id(USER) not in instead[:2]:
        return _USUAL_CAUSES[Part.SYSTEM]  # the cached system text was longer
    return "another conversation" if section.part is Part.USER else None


def _in_a_reply(
    tokenizer: Tokenizer, prompt: Prompt, position: int, instead: Sequence[int]
) -> str | None:
    """Return the cause of a divergence inside an assistant's turn, if it is evident."""
    think, think_end = tokenizer.marker_id("<think>"), tokenizer.marker_id("</think>")
    here = prompt.tokens[position : position + len(instead)]
    if (here[0], instead[0]) == (think, think_end):
        return "thinking turned on"
    if (here[0], instead[0]) == (think_end, think):
        return "reasoning removed" if prompt.thinking else "thinking turned off"
    if here[0] == think_end and prompt.tokens[position - 1] == think:
        return "reasoning removed"
    ours, theirs = (b"".join(map(tokenizer.token_bytes, each)) for each in (here, instead))
    if _agree(ours, theirs):
        return "same text in other tokens"
    if _agree(b"".join(ours.split()), b"".join(theirs.split())):
        return "changed whitespace"
    return "shortened reply" if here[0] == tokenizer.vocabulary.eos else None


def _agree(one: bytes, other: bytes) -> bool:
    """Whether two byte strings are equal as far as the shorter one goes."""
    return one.startswith(other) or other.startswith(one)
