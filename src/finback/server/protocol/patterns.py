"""The fields with which vLLM's clients hold an answer to a regular expression or to choices."""

import re
from typing import Annotated

from pydantic import Field

from finback.server.http.errors import FieldError
from finback.server.protocol.fields import Array, Fields

MAX_PATTERN_LENGTH = 2**14
"""The most characters in a regular expression, or in all the choices together."""

MAX_OPTIONS = 1024

_Regex = Annotated[str, Field(max_length=MAX_PATTERN_LENGTH)]
_Choices = Annotated[Array[str], Field(min_length=1, max_length=MAX_OPTIONS)]

# Python's `re.escape` would also escape whitespace, which llguidance's dialect does not take.
_SPECIAL = re.compile(r"[\\.+*?()|\[\]{}^$#&~-]")


class _StructuredOutputs(Fields):
    regex: _Regex | None = None
    choice: _Choices = Field(default_factory=list)


class PatternFields(Fields):
    """A request's regular expression or choices, in vLLM's older and newer spellings."""

    guided_regex: _Regex | None = None
    guided_choice: _Choices = Field(default_factory=list)
    structured_outputs: _StructuredOutputs = _StructuredOutputs()

    def regex(self) -> str | None:
        """Return the regular expression that the whole answer must match, if there is one."""
        spellings = {
            "guided_regex": self.guided_regex,
            "guided_choice": self.guided_choice or None,
            "structured_outputs.regex": self.structured_outputs.regex,
            "structured_outputs.choice": self.structured_outputs.choice or None,
        }
        given = [(name, value) for name, value in spellings.items() if value is not None]
        if not given:
            return None
        (name, value), *others = given
        if others:
            raise FieldError(name, f"Give either {name} or {others[0][0]}.")
        if isinstance(value, str):
            return value
        if sum(map(len, value)) > MAX_PATTERN_LENGTH:
            raise FieldError(name, f"{name} may have {MAX_PATTERN_LENGTH} characters in all.")
        return "|".join(_SPECIAL.sub(r"\\\g<0>", choice) for choice in value)
