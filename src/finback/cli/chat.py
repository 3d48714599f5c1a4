"""Chat in the terminal."""

import argparse
import importlib
import io
import re
import sys
from contextlib import suppress

from finback.cli.answer_flags import add_answer_flags
from finback.cli.flags import add_model_flags, load_model
from finback.cli.inputs import typed_text
from finback.cli.terminal import note, show
from finback.cli.terminal_chat import TerminalChat
from finback.core.errors import OptionError, RequestError

HINT = "Ctrl-C stops an answer. /clear starts over. /exit or Ctrl-D leaves."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    add_answer_flags(parser)


def execute(args: argparse.Namespace) -> int:
    conversation = TerminalChat(args)
    with suppress(ImportError):
        importlib.import_module("readline")  # gives `input` line editing and a history
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # or one bad byte loses many lines
    with load_model(args) as model:
        note(HINT)
        while (line := _read_line()) not in ("/exit", "/quit"):
            if line == "/clear":
                conversation.clear()
            elif re.fullmatch(r"/[\w?]+", line):  # mistyped, or another program's
                note(f"There is no command {line}. {HINT}", style="yellow")
            elif line:
                try:
                    conversation.ask(model, line)
                except KeyboardInterrupt:
                    note("\nStopped. That turn is forgotten.")
                except RequestError as error:
                    note(f"{error} /clear starts over.", style="red")
    return 0


def _read_line() -> str:
    interactive = sys.stdin.isatty() and sys.stdout.isatty()
    try:
        return typed_text("A line on stdin", input("\n> " if interactive else "")).strip()
    except EOFError:
        if interactive:
            show("\n")
        return "/exit"
    except OptionError as error:
        if not interactive:  # the lines after it would be answered without it
            raise
        note(str(error), style="red")
        return ""
