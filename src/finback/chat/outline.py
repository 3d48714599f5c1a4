"""Where each part of a rendered prompt starts, in tokens."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from finback.chat.markup import DSML

# How the template opens the parts that come before the first turn.
EFFORT_HEADING = "Reasoning Effort:"
TOOLS_HEADING = "## Tools"
FORMAT_HEADING = "## Response Format"

SYSTEM, USER, ASSISTANT = "<｜System｜>", "<｜User｜>", "<｜Assistant｜>"


class Part(Enum):
    EFFORT = "the effort's instruction"
    SYSTEM = "the system text"
    TOOLS = "the tools"
    FORMAT = "the response format"
    LATER_SYSTEM = "system message {}"
    USER = "user turn {}"
    RESULTS = "the tool results of user turn {}"
    REASONING = "the reasoning of assistant turn {}"
    ANSWER = "the answer of assistant turn {}"
    CALLS = "the calls of assistant turn {}"


@dataclass(frozen=True)
class Section:
    """One part of a prompt, and the position of its first token."""

    start: int
    part: Part
    turn: int = 0  # from 1, among the turns of its role

    def __str__(self) -> str:
        return self.part.value.format(self.turn)


class Passage(NamedTuple):
    """A marker that the template wrote, and the text from there to the next one."""

    marker: str
    text: str
    start: int  # the marker's position
    end: int


def outline(passages: Sequence[Passage], encode: Callable[[str], list[int]]) -> list[Section]:
    """Return a prompt's sections in order, from position 0.

    An assistant's turn opens with its reasoning, even if that is empty.
    """
    # V4.1's system text has a marker of its own, and each further system message is a turn.
    opening = 1 if len(passages) > 1 and passages[1].marker == SYSTEM else 0
    roles = (SYSTEM, USER, ASSISTANT)
    turns = (at for at, passage in enumerate(passages) if at > opening and passage.marker in roles)
    first_turn = next(turns, len(passages))
    return [
        *_preamble(passages[opening:first_turn], encode),
        *_turns(passages[first_turn:], systems=opening),
    ]


def _preamble(passages: Sequence[Passage], encode: Callable[[str], list[int]]) -> Iterator[Section]:
    """Yield the sections before the first turn, which have headings and no markers."""
    first, last = passages[0], passages[-1]

    def from_heading(passage: Passage, heading: str, part: Part) -> Iterator[Section]:
        if (at := passage.text.rfind(f"\n\n{heading}")) >= 0:
            yield Section(passage.end - len(encode(passage.text[at:])), part)

    system = 0
    if first.text.startswith(EFFORT_HEADING):
        yield Section(0, Part.EFFORT)
        system = first.start + 1 + len(encode(first.text[: first.text.find("\n\n") + 2]))
    later = list(from_heading(first, TOOLS_HEADING, Part.TOOLS)) if last is not first else []
    later += from_heading(last, FORMAT_HEADING, Part.FORMAT)
    if not later or system < later[0].start:
        yield Section(system, Part.SYSTEM)
    yield from later


def _turns(passages: Sequence[Passage], systems: int) -> Iterator[Section]:
    users = assistants = 0
    part = None
    for marker, text, start, _ in passages:
        if marker == SYSTEM:
            systems += 1
            part = Part.LATER_SYSTEM
            yield Section(start, part, systems)
        elif marker == USER:
            users += 1
            part = Part.RESULTS if text.startswith("<tool_result>") else Part.USER
            yield Section(start, part, users)
        elif marker == ASSISTANT:
            assistants += 1
            part = Part.REASONING
            yield Section(start, part, assistants)
        elif marker == "</think>":
            part = Part.ANSWER
            yield Section(start + 1, part, assistants)
        elif marker == DSML and part is Part.ANSWER:
            part = Part.CALLS
            yield Section(start, part, assistants)
