"""The entry point. It imports little, so that Ctrl-C is quiet while the commands are imported."""

import os
import signal
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

# These drop log lines rather than wait for a reader. What others put on stderr is for a person.
_SERVING_COMMANDS = ("serve", "worker")


def main(argv: Sequence[str] | None = None) -> int:
    _reopen_closed_stdio()
    arguments = sys.argv[1:] if argv is None else argv
    with ExitStack() as stack:
        try:
            from finback.cli.dispatch import dispatch
            from finback.cli.log_queue import queued_stderr

            if arguments and arguments[0] in _SERVING_COMMANDS:
                stack.enter_context(queued_stderr())
            return dispatch(arguments)
        except KeyboardInterrupt:
            # Exit may still wait for a slow step. One more Ctrl-C then ends the process outright.
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            with suppress(OSError):
                print(file=sys.stderr, flush=True)
            return 130


def _reopen_closed_stdio() -> None:
    """Point any standard file that the parent has closed at /dev/null. Python leaves it None."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, Path(os.devnull).open(mode))  # noqa: SIM115
