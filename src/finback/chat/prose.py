"""Follows a reply's Markdown just far enough to say whether its next tag stands in code."""

_FENCES = ("```", "~~~")


class Prose:
    """The place that reasoning or content has reached: in a line, a code span or a fence."""

    def __init__(self) -> None:
        self.last = ""  # the last character
        self._is_fenced = False
        self._head = ""  # the line's first characters after its indentation
        self._backticks = 0  # on this line

    @property
    def starts_line(self) -> bool:
        return self.last in ("", "\n")

    @property
    def in_code(self) -> bool:
        return self._is_fenced or self._backticks % 2 == 1

    def add(self, text: str) -> None:
        for number, line in enumerate(text.split("\n")):
            if number:
                # A line with both fences is a code span.
                if self._head in _FENCES and self._backticks < 6:
                    self._is_fenced = not self._is_fenced
                self._head, self._backticks = "", 0
            self._head = (self._head + line).lstrip()[:3]
            self._backticks += line.count("`")
        self.last = text[-1:] or self.last
