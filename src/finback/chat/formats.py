"""What sets the chat formats of V4 and V4.1 apart. A checkpoint's `Vocabulary` names its format."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType

from finback.chat.markup import Kind, Spellings
from finback.core.config import V4, V41, Architecture
from finback.core.errors import RequestError

EFFORT_NUMBERS = range(1, 101)


@dataclass(frozen=True, kw_only=True)
class ChatFormat:
    """One model's way to spell a conversation."""

    architecture: Architecture
    tags: Spellings
    has_system_turns: bool  # a system message has a marker, and stays in its place
    has_numeric_effort: bool

    def check_effort(self, effort: object) -> None:
        """Refuse an effort that is a number, unless this format can show it."""
        if effort is None or isinstance(effort, str):
            return
        if type(effort) is not int or effort not in EFFORT_NUMBERS:
            raise RequestError(
                f"The effort must be a level or a whole number from 1 to 100, not {effort!r:.40}."
            )
        if not self.has_numeric_effort:
            raise RequestError(
                "Only V4.1 takes a number as the effort. This model takes low, high or max."
            )


CHAT_FORMATS: Mapping[Architecture, ChatFormat] = MappingProxyType(
    {
        V4: ChatFormat(
            architecture=V4,
            tags={Kind.BLOCK: "tool_calls", Kind.CALL: "invoke", Kind.ARGUMENT: "parameter"},
            has_system_turns=False,
            has_numeric_effort=False,
        ),
        V41: ChatFormat(
            architecture=V41,
            tags={Kind.BLOCK: " calls", Kind.CALL: " invoke", Kind.ARGUMENT: " parameter"},
            has_system_turns=True,
            has_numeric_effort=True,
        ),
    }
)
