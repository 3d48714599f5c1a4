"""Answer one prompt on stdout.

Thinking, progress and timings go to stderr.
"""

import argparse
import os
import stat

from finback.cli.answer_flags import add_answer_flags
from finback.cli.flags import add_model_flags, load_model
from finback.cli.inputs import piped_text, typed_text
from finback.cli.terminal import note
from finback.cli.terminal_chat import TerminalChat
from finback.core.errors import OptionError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    parser.usage = "%(prog)s MODEL -p TEXT [options]"
    parser.add_argument("-p", "--prompt", metavar="TEXT", help="default: what is piped to stdin")
    add_answer_flags(parser)


def execute(args: argparse.Namespace) -> int:
    conversation = TerminalChat(args)
    prompt = piped_text() if args.prompt is None else typed_text("-p", args.prompt)
    if not prompt.strip():
        raise OptionError('There is no prompt. Pass -p "TEXT", or pipe text to stdin.')
    if args.prompt is not None and _stdin_is_redirected():
        note("The prompt is -p alone: stdin is not read.", style="yellow")
    with load_model(args) as model:
        conversation.ask(model, prompt)
    return 0


def _stdin_is_redirected() -> bool:
    """Whether stdin is a pipe or a file. Reading it could block, or take a script's next lines."""
    mode = os.fstat(0).st_mode
    return stat.S_ISFIFO(mode) or stat.S_ISREG(mode)
