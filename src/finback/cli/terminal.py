"""What commands put on a terminal. Answers go to stdout, and everything else to stderr."""

import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

from rich.console import Console

from finback.core.errors import FinbackError
from finback.core.progress import Progress

_ERROR_WAIT_S = 0.2
_STYLES = {logging.WARNING: "yellow", logging.ERROR: "red", logging.CRITICAL: "red"}

# C0 and C1 controls except tab and newline, and the overrides that reorder a line.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202d\u202e]")


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey, so that text stays text."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def show(text: str) -> None:
    """Write text to stdout at once. It is escaped for a pipe too, which may end at a terminal."""
    encoding = sys.stdout.encoding
    try:
        sys.stdout.write(printable(text).encode(encoding, "backslashreplace").decode(encoding))
        sys.stdout.flush()
    except OSError as error:
        # Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            raise
        raise FinbackError(f"Cannot write to stdout: {error.strerror}.") from None


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Raise the error. Rich would discard stdout, and exit from the thread that wrote."""
        raise BrokenPipeError


def note(text: str, style: str = "dim", end: str = "\n") -> None:
    """Print to stderr, with nothing in `text` read as markup or as a control sequence."""
    _Console(file=sys.stderr).out(printable(text), style=style, end=end, highlight=False)


def log_line(text: str, style: str = "dim") -> None:
    """Print a note if stderr can take it. A log on a full disk must not stop the work."""
    with suppress(OSError):
        note(text, style)


class LogHandler(logging.Handler):
    """Prints finback's log on stderr, with warnings in yellow and errors in red."""

    plain_file: TextIO | None = None  # if set, lines go there, with no colour

    def emit(self, record: logging.LogRecord) -> None:
        file = self.plain_file or sys.stderr
        if self.plain_file:
            with suppress(OSError):
                file.write(self.format(record) + "\n")
        else:
            log_line(self.format(record), _STYLES.get(record.levelno, "dim"))
        # An abrupt exit may follow an error, so a `LogQueue` gets a moment to pass the line on.
        if record.levelno >= logging.ERROR and hasattr(file, "drain"):
            file.drain(_ERROR_WAIT_S)


@contextmanager
def progress_bars() -> Iterator[Progress]:
    """Show progress as a bar for each task on a terminal, and as a line for each in a log."""
    import rich.progress  # slow to import, and some commands show none

    console = _Console(file=sys.stderr)
    bars = rich.progress.Progress(
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.TaskProgressColumn(),
        rich.progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_interactive,
    )
    tasks: dict[str, rich.progress.TaskID] = {}

    def report(task: str, done: int, total: int) -> None:
        if task not in tasks:
            tasks[task] = bars.add_task(printable(task))
            if bars.disable:
                log_line(f"{task} ...")
        bars.update(tasks[task], completed=done, total=total)

    with bars:
        yield report
